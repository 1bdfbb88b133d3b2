"""Sidecars have namespaces and rules of their own, and a bridge between them."""

import modal
import pytest
from modal.exception import InvalidError

from support import BUSYBOX, covers, sh
from support.calls import with_calls
from support.mocks import GREETER_PORT, REFUSED, greeting, wait_for_listener
from support.world import OTHER_PUBLIC, PRIVATE, PUBLIC

pytestmark = pytest.mark.filterwarnings("ignore::modal.exception.DeprecationError")

VIA_PROXY = {"experimental_options": {"proxy_traffic_via_sidecar": "proxy"}}


def saying(word: str, port: int = GREETER_PORT) -> list[str]:
    return ["nc", "-ll", "-p", str(port), "-e", "echo", word]


@pytest.fixture
def add(daemon):
    """Adds a sidecar that answers with its `word`."""
    image = modal.Image.from_registry(BUSYBOX).build(daemon.app())

    def add(sb, name: str, word: str = "", port: int = GREETER_PORT, **options):
        command = saying(word or name, port)
        sidecar = sb._experimental_sidecars.create(*command, name=name, image=image, **options)
        wait_for_listener(sidecar, port)
        return sidecar

    return add


@pytest.mark.parametrize("blocked", [False, True])
def test_containers_reach_each_other_by_name_on_the_same_port(daemon, add, blocked):
    sb = daemon.create(*saying("main"), block_network=blocked)
    wait_for_listener(sb, GREETER_PORT)
    web, db = add(sb, "web"), add(sb, "My_DB")
    for container in (sb, web, db):
        names = ["main", "web", "My_DB"]
        assert [greeting(container, name) for name in names] == names
        assert greeting(container, PUBLIC) == (REFUSED if blocked else PUBLIC)
        assert greeting(container, PRIVATE) == REFUSED


def test_a_name_comes_and_goes_and_belongs_to_one_sandbox(daemon, sb, add):
    assert greeting(sb, "web") == "unknown name"
    web = add(sb, "web", "first")
    other = daemon.create()
    add(other, "db")
    assert (greeting(sb, "web"), greeting(other, "web")) == ("first", "unknown name")
    web.terminate(wait=True)
    assert greeting(sb, "web") == "unknown name"
    add(sb, "web", "second")
    assert greeting(sb, "web") == "second"


def test_udp_crosses_the_bridge_and_a_loopback_is_private(sb, add):
    web = add(sb, "web")
    sh(web, "mkdir /www; echo private > /www/file; httpd -p 127.0.0.1:80 -h /www")
    assert sh(web, "wget -qO- http://127.0.0.1/file").out == "private\n"
    assert greeting(sb, "127.0.0.1", 80) == greeting(sb, "web", 80) == REFUSED
    listener = with_calls(web).exec("calls", "receive", "53", text=False)
    output = iter(listener.stdout)
    assert next(output) == b"ok\n"
    sb.exec("nslookup", "over-udp", "web")
    assert b"over-udp" in b"".join(output)


@covers("Sandbox._experimental_sidecars.create(outbound_cidr_allowlist=)", evidence="sdk docs")
def test_a_sidecar_has_its_own_rules_and_its_attempts_are_on_record(daemon, add):
    sb = daemon.create(*saying("main"), outbound_cidr_allowlist=[PUBLIC])
    wait_for_listener(sb, GREETER_PORT)
    free, closed = add(sb, "free"), add(sb, "closed", outbound_cidr_allowlist=[])
    assert [greeting(one, OTHER_PUBLIC) for one in (sb, free)] == [REFUSED, OTHER_PUBLIC]
    assert [greeting(closed, host) for host in (PUBLIC, "main")] == [REFUSED, "main"]
    closed.terminate(wait=True)

    attempts = {
        (it["sidecar"], it["host"], it["allowed"]) for it in daemon.explain(sb)["connections"]
    }
    expected = {
        (None, OTHER_PUBLIC, False),
        ("free", OTHER_PUBLIC, True),
        ("closed", PUBLIC, False),
    }
    assert attempts == expected
    assert f"{PUBLIC}:7 from sidecar closed" in daemon.cli("explain", sb.object_id).out


@covers("Sandbox.create(experimental_options=proxy_traffic_via_sidecar)", evidence="docs")
def test_port_443_goes_to_the_named_sidecar_or_nowhere(daemon, mocks, add):
    sb = daemon.create(outbound_cidr_allowlist=[OTHER_PUBLIC], **VIA_PROXY)
    assert mocks.fetch_https(sb, PUBLIC, "allowed.test") is None
    proxy = add(sb, "proxy", port=443)
    assert greeting(sb, PUBLIC, 443) == greeting(sb, OTHER_PUBLIC, 443) == "proxy"
    assert greeting(sb, PUBLIC) == REFUSED
    proxy.terminate(wait=True)
    assert mocks.fetch_https(sb, OTHER_PUBLIC, "other.test") is None
    assert mocks.seen == []

    # TLS passes whole, from the main container through the sidecar to the server.
    image = modal.Image.from_registry(BUSYBOX).build(daemon.app())
    relay = ["nc", "-ll", "-p", "443", "-e", "nc", PUBLIC, "443"]
    wait_for_listener(sb._experimental_sidecars.create(*relay, name="proxy", image=image), 443)
    sb._experimental_set_outbound_network_policy(outbound_cidr_allowlist=[])
    assert mocks.fetch_https(sb, OTHER_PUBLIC, "allowed.test") == PUBLIC


def test_relaying_is_refused_beside_other_rules_and_for_a_bad_name(daemon):
    policy = modal.OutboundPolicy(routes=[modal.OutboundRoute.any()])
    for options in (
        VIA_PROXY | {"block_network": True},
        VIA_PROXY | {"outbound_domain_allowlist": ["allowed.test"]},
        VIA_PROXY | {"outbound_policy": policy},
        {"experimental_options": {"proxy_traffic_via_sidecar": "main"}},
        {"experimental_options": {"proxy_traffic_via_sidecar": "a b"}},
    ):
        with pytest.raises(InvalidError, match="proxy_traffic_via_sidecar"):
            daemon.create(**options)
    with pytest.raises(InvalidError, match="proxy_traffic_via_sidecar"):
        daemon.create(**VIA_PROXY).set_outbound_policy(policy)

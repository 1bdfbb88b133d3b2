"""`--mock` and `OutboundRoute.https`, for which the daemon ends TLS."""

import json
import ssl
from pathlib import Path

import modal
import pytest
from modal import OutboundPolicy, OutboundRoute
from modal.exception import InvalidError

from support import BUSYBOX, covers, sh, unique
from support.mocks import REFUSED, greeting
from support.site import AUTHORITY, Site, ask, connected, fetch, over_http2
from support.web import mirroring
from support.world import PUBLIC

pytestmark = pytest.mark.filterwarnings("ignore::modal.exception.DeprecationError")

CUT = (ssl.SSLError, ConnectionError)


@pytest.fixture(scope="module")
def mocked(shared_mocks):
    """An offline daemon, and the mock that answers for api.test and *.wild.test."""
    world, mock = shared_mocks.world, Site()
    with (
        mock.on_loopback(world.host.listen("127.0.0.1")) as port,
        mirroring(sockets := world.host.listen("127.0.0.1")),
        world.new_host() as host,
    ):
        names = [f"api.test={port}", f"*.wild.test={port}", "down.test=1"]
        names.append(f"sockets.test={sockets.getsockname()[1]}")
        yield world.serve(host, "--offline", *(f"--mock={name}" for name in names)), mock


def test_a_mock_answers_http_and_https_offline(mocked, mocks):
    sb = mocked[0].create()
    for url in ("http://api.test/mirror", "https://a.b.wild.test:8443/mirror"):
        request = json.loads(fetch(sb, f"{url}?a=1", "sent", Authorization="Bearer key").text)
        assert (request["target"], request["body"]) == ("/mirror?a=1", "sent")
        assert dict(request["headers"])["authorization"] == "Bearer key"
        assert dict(request["headers"])["host"] == url.split("/")[2]
    down = fetch(sb, "https://down.test/")
    assert down.status == 502 and "the mock of down.test, on port 1" in down.text
    assert (greeting(sb, "allowed.test"), greeting(sb, PUBLIC)) == ("unknown name", REFUSED)
    assert mocks.asked == mocks.seen == []


def test_a_sandboxs_own_rules_come_before_a_mock(mocked):
    daemon, _ = mocked
    sb = daemon.create(outbound_domain_allowlist=["api.test"])
    assert fetch(sb, "https://api.test/file").status == 200
    assert fetch(sb, "https://api.test/file", Host="a.wild.test").status == 421
    assert greeting(sb, "api.test", 80) == REFUSED
    with pytest.raises(CUT):
        fetch(sb, "https://a.wild.test/file")
    assert greeting(daemon.create(block_network=True), "api.test", 443) == "unknown name"


def test_events_stream_over_http2(mocked):
    daemon, mock = mocked
    cookies = ("cookie", "a=1"), ("cookie", "b=2")
    pieces = over_http2(daemon.create(), "https://api.test/events", *cookies)
    assert b"one" in next(pieces)
    mock.proceed.set()
    assert b"".join(pieces).endswith(b"[DONE]\n\n")
    assert ["cookie", "a=1; b=2"] in mock.seen[-1]["headers"]


def test_a_websocket_reaches_a_mock(mocked):
    with connected(mocked[0].create(), "https://sockets.test/") as client:
        opening = {"Upgrade": "websocket", "Connection": "Upgrade", "Sec_WebSocket_Version": "13"}
        assert (
            ask(client, "/", Sec_WebSocket_Key="AAAAAAAAAAAAAAAAAAAAAA==", **opening).status == 101
        )
        client.sock.sendall(b"\x81\x82\0\0\0\0hi")
        assert client.sock.recv(100) == b"\x81\x02hi"


def test_the_authority_stays_out_of_the_host_and_of_images(mocked):
    daemon, _ = mocked
    image = modal.Image.from_registry(BUSYBOX).run_commands(
        f"test -s {AUTHORITY}; echo > /etc/made"
    )
    sb = daemon.create(image=image)
    line = sh(sb, f"sed -n 3p {AUTHORITY}").out.strip().encode()
    assert "PRIVATE" not in sh(sb, "cat /etc/modal/* /etc/sandlot/*").out
    sh(sb, "echo > /etc/modal/mine")
    snapshot = sb.snapshot_filesystem()
    sb.terminate(wait=True)

    blocked = daemon.create(image=snapshot, block_network=True)
    assert sh(blocked, "ls /etc/made /etc/modal/*; env | grep -c CERT || :").out.split() == [
        "/etc/made",
        "/etc/modal/mine",
        "0",
    ]
    for variable in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"):
        assert line not in Path(daemon.variables[variable]).read_bytes()


def test_only_mocked_names_are_decrypted_and_added_mocks_can_be_cleared(site_host, world, site):
    daemon, mock = world.serve(site_host), Site()
    assert sh(daemon.create(), f"test -e {AUTHORITY}", check=False).code == 1
    real = ssl.create_default_context(cafile=site.certificate)
    with mock.on_loopback(world.host.listen("127.0.0.1")) as port:
        daemon.cli("mock", "add", f"api.site.test={port}")
        sb = daemon.create()
        fetch(sb, "https://api.site.test/file")
        fetch(sb, "https://site.test/count", context=real)
    daemon.cli("mock", "clear")
    fetch(sb, "https://api.site.test/count", context=real)
    assert (mock.counts, site.counts) == ({"/file": 1}, {"/count": 2})

    for mistake, advice in ((f"a.test={daemon.port}", "daemon's own"), ("a.test", "such as")):
        assert advice in daemon.cli("mock", "add", mistake, check=False).err


def decrypting(*routes: OutboundRoute) -> OutboundPolicy:
    return OutboundPolicy(allow_tls_decryption=True, routes=routes)


def with_key(secret: modal.Secret) -> OutboundRoute:
    replacement = {"secret": secret, "headers": {"X-Key": "Bearer $KEY $$1"}}
    return OutboundRoute.https(domains=["*.site.test"], header_replacements=[replacement])


def keys_sent(site: Site) -> list[str]:
    return [text for name, text in site.seen[-1]["headers"] if name == "x-key"]


@covers("OutboundRoute.https", "OutboundPolicy(allow_tls_decryption=)", evidence="sdk")
@pytest.mark.parametrize("rest", [OutboundRoute.any(), OutboundRoute.any().block()], ids=repr)
def test_an_https_route_sets_headers_that_the_sandbox_never_sees(site_host, world, site, rest):
    daemon, name = world.serve(site_host), unique()
    modal.Secret.objects.create(name, {"KEY": "named-value"})
    plain = OutboundRoute.tls(domains=["plain.site.test"])
    policy = decrypting(plain, with_key(modal.Secret.from_name(name)), rest)
    sb = daemon.create(outbound_policy=policy)
    with connected(sb, "https://api.site.test/") as client:
        ask(client, "/count", x_KEY="its own")
        assert keys_sent(site) == ["Bearer named-value $1"]
        assert ask(client, "/count", Host="site.test").status == 421

        inline = modal.Secret.from_dict({"KEY": "inline-value"})
        sb.set_outbound_policy(decrypting(plain, with_key(inline), rest))
        ask(client, "/count")
        assert keys_sent(site) == ["Bearer inline-value $1"]

    real = ssl.create_default_context(cafile=site.certificate)
    fetch(sb, "https://plain.site.test/count", context=real)
    assert keys_sent(site) == [] and len(site.seen) == 3
    inside = sh(sb, "env; cat /etc/modal/* /etc/sandlot/*").out
    assert "-value" not in inside + json.dumps(daemon.explain(sb)) + daemon.log()


def test_a_secret_goes_to_no_server_that_the_host_does_not_trust(daemon, site):
    route = with_key(modal.Secret.from_dict({"KEY": "inline-value"}))
    sb = daemon.create(outbound_policy=decrypting(route, OutboundRoute.any()))
    reply = fetch(sb, "https://api.site.test/count")
    assert reply.status == 502 and "invalid peer certificate" in reply.text
    assert fetch(sb, "http://api.site.test/count").text == "1 0"
    assert keys_sent(site) == []


def test_decryption_is_fixed_at_the_start_and_a_missing_key_is_named(daemon, sb):
    with pytest.raises(InvalidError, match="must keep it False"):
        sb.set_outbound_policy(decrypting(OutboundRoute.any()))
    allowing = daemon.create(outbound_policy=decrypting(OutboundRoute.any()))
    with pytest.raises(InvalidError, match="must keep it True"):
        allowing.set_outbound_policy(OutboundPolicy(routes=[OutboundRoute.any()]))
    route = with_key(modal.Secret.from_dict({"OTHER": "value"}))
    with pytest.raises(InvalidError, match="X-Key.*no key KEY"):
        daemon.create(outbound_policy=decrypting(route, OutboundRoute.any()))

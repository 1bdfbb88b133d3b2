"""A sandbox's own rules: allowlists, routes, and replacing either while it runs."""

import modal.experimental
import pytest
from modal import OutboundPolicy, OutboundRoute
from modal.exception import ConflictError, InvalidError, NotFoundError, UnimplementedError

from support import BUSYBOX, covers, refuses, sh, warns
from support.mocks import GREETER_PORT, REFUSED, dial, greeting
from support.world import LINK_LOCAL, OTHER_PUBLIC, PRIVATE, PUBLIC

# SDK 1.7 deprecates the allowlists, which clients such as Harbor still use.
pytestmark = pytest.mark.filterwarnings("ignore::modal.exception.DeprecationError")


def only(*routes: OutboundRoute) -> OutboundPolicy:
    return OutboundPolicy(routes=[*routes, OutboundRoute.any().block()])


@covers("Sandbox.create(outbound_cidr_allowlist=)", evidence="reported")
def test_a_cidr_list_allows_any_port_there_and_every_name_resolves(daemon, mocks):
    sb = daemon.create(outbound_cidr_allowlist=["203.0.113.0/24"])
    assert greeting(sb, "other.test") == REFUSED
    assert greeting(sb, "allowed.test") == PUBLIC
    assert sh(sb, f"wget -qO- http://{PUBLIC}/").out == PUBLIC
    assert mocks.seen == [(PUBLIC, GREETER_PORT), (PUBLIC, 80)]


def test_a_list_only_narrows_and_an_empty_one_allows_nothing(daemon, mocks):
    empty = daemon.create(outbound_cidr_allowlist=[])
    assert greeting(empty, PUBLIC) == REFUSED
    wide = daemon.create(outbound_cidr_allowlist=["0.0.0.0/0", LINK_LOCAL, PRIVATE])
    assert [greeting(wide, address) for address in (LINK_LOCAL, PRIVATE)] == [REFUSED] * 2
    assert greeting(wide, PUBLIC) == PUBLIC
    assert mocks.seen == [(PUBLIC, GREETER_PORT)]


@covers("Sandbox.create(outbound_domain_allowlist=)", evidence="sdk reported")
def test_a_domain_list_allows_only_tls_on_443_to_those_names(daemon, mocks):
    sb = daemon.create(outbound_domain_allowlist=["*.allowed.test"])
    assert greeting(sb, "deep.sub.allowed.test", 80) == REFUSED
    for name in ("other.test", PUBLIC):
        assert mocks.fetch_https(sb, PUBLIC, name) is None, name
    assert sh(sb, f"wget -qO- http://{PUBLIC}:443/", check=False).code != 0
    assert mocks.fetch_https(sb, "deep.sub.allowed.test", "deep.sub.allowed.test") == PUBLIC
    assert mocks.seen == [(PUBLIC, 443)]


@covers("Sandbox.create(outbound_domain_allowlist=)", evidence="docs")
def test_a_wildcard_covers_its_own_domain_in_a_list_but_not_in_a_route(daemon, mocks):
    listed = daemon.create(outbound_domain_allowlist=["*.allowed.test"])
    assert mocks.fetch_https(listed, PUBLIC, "allowed.test") == PUBLIC
    routed = daemon.create(outbound_policy=only(OutboundRoute.tls(domains=["*.allowed.test"])))
    assert mocks.fetch_https(routed, PUBLIC, "allowed.test") is None
    assert mocks.fetch_https(routed, PUBLIC, "deep.sub.allowed.test") == PUBLIC


def test_a_false_server_name_leads_to_that_name_and_not_to_the_address_dialled(daemon, mocks):
    sb = daemon.create(outbound_domain_allowlist=["allowed.test"])
    assert mocks.fetch_https(sb, OTHER_PUBLIC, "allowed.test") == PUBLIC
    assert mocks.seen == [(PUBLIC, 443)]


def test_an_allowed_name_cannot_lead_to_a_closed_address(daemon, mocks):
    sb = daemon.create(outbound_domain_allowlist=["*"])
    for name in ("inside.allowed.test", "loopback.allowed.test"):
        assert mocks.fetch_https(sb, PUBLIC, name) is None, name
    # The sandbox's look-up gets the first answer, and the daemon's own gets the second.
    mocks.answers["moving.allowed.test"] = [PUBLIC, LINK_LOCAL]
    assert mocks.fetch_https(sb, "moving.allowed.test", "moving.allowed.test") is None
    assert mocks.fetch_https(sb, "allowed.test", "allowed.test") == PUBLIC
    assert mocks.seen == [(PUBLIC, 443)]


@covers("Sandbox.create(outbound_policy=)", evidence="sdk")
def test_routes_that_end_in_a_block_filter_dns_too(daemon, mocks):
    routes = OutboundRoute.tls(domains=["allowed.test"]), OutboundRoute.ip(cidrs=[OTHER_PUBLIC])
    sb = daemon.create(outbound_policy=only(*routes))
    assert greeting(sb, "other.test") == "unknown name"
    assert greeting(sb, "allowed.test") == REFUSED
    assert greeting(sb, OTHER_PUBLIC) == OTHER_PUBLIC
    assert mocks.fetch_https(sb, "allowed.test", "allowed.test") == PUBLIC
    assert mocks.seen == [(OTHER_PUBLIC, GREETER_PORT), (PUBLIC, 443)]
    assert set(mocks.asked) == {"allowed.test"}


def test_routes_that_end_open_leave_the_default(daemon, mocks):
    routes = [OutboundRoute.ip(cidrs=[PRIVATE]), OutboundRoute.any()]
    sb = daemon.create(outbound_policy=OutboundPolicy(routes=routes))
    assert (greeting(sb, PRIVATE), greeting(sb, "other.test")) == (REFUSED, OTHER_PUBLIC)
    assert mocks.seen == [(OTHER_PUBLIC, GREETER_PORT)]


@covers("Sandbox.set_outbound_policy", evidence="sdk")
@covers("Sandbox._experimental_set_outbound_network_policy", evidence="sdk")
@pytest.mark.parametrize("by", ["routes", "allowlist"])
def test_a_new_policy_cuts_what_it_no_longer_allows(sb, mocks, by):
    with dial(sb, PUBLIC) as kept, dial(sb, OTHER_PUBLIC) as cut:
        assert kept.recv(100) and cut.recv(100)
        if by == "routes":
            sb.set_outbound_policy(only(OutboundRoute.ip(cidrs=[PUBLIC])))
        else:
            sb._experimental_set_outbound_network_policy(outbound_cidr_allowlist=[PUBLIC])
        assert cut.recv(100) == b""
        kept.sendall(b"still here")
        assert kept.recv(100) == b"still here"
    assert greeting(sb, OTHER_PUBLIC) == REFUSED
    assert mocks.seen.count((OTHER_PUBLIC, GREETER_PORT)) == 1

    sb.set_outbound_policy(OutboundPolicy(routes=[OutboundRoute.any()]))
    assert greeting(sb, OTHER_PUBLIC) == OTHER_PUBLIC


@covers("Sandbox.set_outbound_policy", evidence="sdk")
def test_policies_that_cannot_be_replaced(daemon):
    with pytest.raises(ConflictError, match="block_network"):
        daemon.create(block_network=True).set_outbound_policy(only())

    sb = daemon.create()
    sb.set_outbound_policy(only())
    with pytest.raises(ConflictError, match="set_outbound_policy"):
        sb._experimental_set_outbound_network_policy()
    assert greeting(sb, PUBLIC) == REFUSED

    sb.terminate(wait=True)
    with pytest.raises(NotFoundError, match="shut down"):
        sb.set_outbound_policy(only())


@covers("Sandbox.create(outbound_cidr_allowlist=)", evidence="tested reported")
def test_bad_entries_are_refused_by_name(daemon):
    for options, message in [
        ({"outbound_cidr_allowlist": ["not-a-cidr"]}, "Invalid CIDR: not-a-cidr"),
        ({"outbound_cidr_allowlist": ["2001:db8::/32"]}, "Invalid CIDR: 2001:db8::/32"),
        ({"outbound_domain_allowlist": ["https://a.test"]}, "Invalid domain: https://a.test"),
        ({"inbound_cidr_allowlist": ["nope"]}, "Invalid CIDR: nope"),
        (
            {
                "outbound_policy": OutboundPolicy(
                    routes=[OutboundRoute.ip(cidrs=["x"]), OutboundRoute.any()]
                )
            },
            "Invalid CIDR: x",
        ),
    ]:
        with pytest.raises(InvalidError, match=message):
            daemon.create(**options)


def test_a_list_holds_a_thousand_entries_and_no_more(daemon):
    cidrs = [f"198.18.{n // 100}.{n % 100 * 2}" for n in range(999)] + [PUBLIC]
    sb = daemon.create(outbound_cidr_allowlist=cidrs)
    assert (greeting(sb, PUBLIC), greeting(sb, OTHER_PUBLIC)) == (PUBLIC, REFUSED)
    with pytest.raises(InvalidError, match="1001 CIDRs and domains.*1000"):
        daemon.create(outbound_cidr_allowlist=[*cidrs, OTHER_PUBLIC])


@refuses("Sandbox.create(_experimental_outbound_policy=)")
@refuses("Sandbox._experimental_update_outbound_policy")
def test_the_deprecated_header_replacement_is_refused_by_name(daemon, sb):
    older = modal.experimental.OutboundPolicy().with_header_replacement(
        domain="allowed.test", headers={"X-Key": "value"}
    )
    for call in (
        lambda: daemon.create(_experimental_outbound_policy=older),
        lambda: sb._experimental_update_outbound_policy(older),
    ):
        with pytest.raises(UnimplementedError, match="TLS decryption"):
            call()


@warns("Sandbox.create(inbound_cidr_allowlist=)")
def test_an_inbound_list_is_warned_about(host, world):
    script = f"""
        import modal
        modal.Sandbox.create(
            app=modal.App.lookup("inbound", create_if_missing=True),
            image=modal.Image.from_registry("{BUSYBOX}"),
            inbound_cidr_allowlist=["203.0.113.0/24"],
        )
    """
    assert "inbound_cidr_allowlist= has no effect" in world.serve(host).python(script).err

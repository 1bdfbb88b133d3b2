"""Where a sandbox with no rules of its own can connect, and the flags that change that."""

import socket

import pytest

from support import covers, sh
from support.mocks import (
    CLOSED_HOST_PORT,
    GREETER_PORT,
    OPEN_HOST_PORT,
    REFUSED,
    greeting,
    wait_for_listener,
)
from support.world import CARRIER_NAT, HOST_ADDRESS, LINK_LOCAL, NAMESERVER, PRIVATE, PUBLIC

HOST_ALIAS = "host.sandlot.internal"


@covers("Sandbox.create", evidence="sdk reported")
def test_public_addresses_are_open_and_the_rest_fail_at_connect(sb, mocks, world):
    closed = [PRIVATE, CARRIER_NAT, LINK_LOCAL, HOST_ADDRESS]
    for address in closed:
        assert greeting(sb, address) == REFUSED, address
    assert greeting(sb, PUBLIC) == PUBLIC
    assert sh(sb, "wget -qO- http://allowed.test/").out == PUBLIC
    assert mocks.seen == [(PUBLIC, GREETER_PORT), (PUBLIC, 80)]

    for address in closed:
        with world.host.connect(address, GREETER_PORT) as from_the_host:
            assert from_the_host.recv(100).decode().strip() == address


@pytest.mark.parametrize("blocked", [False, True])
def test_eth0_has_an_address_and_the_default_route(daemon, blocked):
    sb = daemon.create("nc", "-ll", "-p", "7", "-e", "echo", "inside", block_network=blocked)
    address = sh(sb, "ip -o address show eth0").out.split()[3].split("/")[0]
    assert " dev eth0 " in sh(sb, "ip route | grep ^default").out
    wait_for_listener(sb, GREETER_PORT)
    assert greeting(sb, address) == "inside"


def test_a_name_is_judged_by_the_address_of_each_look_up(sb, mocks):
    assert greeting(sb, "inside.allowed.test") == REFUSED
    mocks.answers["moving.test"] = [PUBLIC, LINK_LOCAL]
    assert [greeting(sb, "moving.test") for _ in range(2)] == [PUBLIC, REFUSED]
    assert greeting(sb, "missing.test") == "unknown name"
    assert mocks.seen == [(PUBLIC, GREETER_PORT)]


def test_an_ipv4_address_in_ipv6_clothing_is_judged_as_itself(sb, mocks):
    assert greeting(sb, f"::ffff:{LINK_LOCAL}") == REFUSED
    assert greeting(sb, "2001:db8::1") == "Network is unreachable"
    assert greeting(sb, f"::ffff:{PUBLIC}") == PUBLIC
    assert mocks.seen == [(PUBLIC, GREETER_PORT)]


def test_udp_and_ping_fail_at_once(sb, mocks):
    assert "not permitted" in sh(sb, f"nslookup other.test {NAMESERVER}", check=False).err
    assert "not permitted" in sh(sb, f"ping -c1 {PUBLIC}", check=False).err
    assert PUBLIC in sh(sb, "nslookup -type=a allowed.test").out
    assert set(mocks.asked) == {"allowed.test"}


def test_allow_host_opens_one_port_of_the_hosts_loopback(sb, mocks):
    assert greeting(sb, HOST_ALIAS, CLOSED_HOST_PORT) == REFUSED
    assert greeting(sb, "127.0.0.1", OPEN_HOST_PORT) == REFUSED
    assert greeting(sb, HOST_ALIAS, OPEN_HOST_PORT) == "127.0.0.1"
    assert mocks.seen == [("127.0.0.1", OPEN_HOST_PORT)]


def test_nothing_opens_the_daemons_own_port(world, host):
    door = socket.create_server(("127.0.0.1", 0))
    port = door.getsockname()[1]
    daemon = world.serve(host, "--allow-host", port, "--allow-host", OPEN_HOST_PORT, door=door)
    sb = daemon.create()
    assert greeting(sb, HOST_ALIAS, port) == REFUSED
    assert greeting(sb, HOST_ALIAS, OPEN_HOST_PORT) == "127.0.0.1"
    assert f"--allow-host {port} has no effect" in daemon.log()


@pytest.mark.parametrize(
    ("options", "reached"),
    [
        (["--allow-net", "10.9.0.0/16", "--allow-net", "169.254.0.0/16"], [PUBLIC, PRIVATE]),
        (["--share-mirrors"], [PUBLIC, PRIVATE, CARRIER_NAT]),
    ],
    ids=["allow-net", "share-mirrors"],
)
def test_flags_open_private_ranges_and_never_link_local(world, host, mocks, options, reached):
    daemon = world.serve(host, *options)
    sb = daemon.create()
    for address in (PUBLIC, PRIVATE, CARRIER_NAT, LINK_LOCAL, HOST_ADDRESS):
        assert greeting(sb, address) == (address if address in reached else REFUSED)
    assert [address for address, _ in mocks.seen] == reached


def test_offline_leaves_only_the_allowed_host_ports(world, host, mocks):
    sb = world.serve(host, "--offline", "--share-mirrors", "--allow-host", OPEN_HOST_PORT).create()
    assert [greeting(sb, address) for address in (PUBLIC, PRIVATE)] == [REFUSED] * 2
    assert greeting(sb, "allowed.test") == "unknown name"
    assert greeting(sb, HOST_ALIAS, OPEN_HOST_PORT) == "127.0.0.1"
    assert (mocks.seen, mocks.asked) == ([("127.0.0.1", OPEN_HOST_PORT)], [])


@covers("Sandbox.create(block_network=)", evidence="docs reported")
def test_block_network_leaves_only_loopback(daemon, mocks):
    blocked = daemon.create("nc", "-ll", "-p", "7", "-e", "echo", "inside", block_network=True)
    assert greeting(blocked, PUBLIC) == REFUSED
    assert greeting(blocked, HOST_ALIAS, OPEN_HOST_PORT) == REFUSED
    assert greeting(blocked, "allowed.test") == "unknown name"
    wait_for_listener(blocked, GREETER_PORT)
    assert greeting(blocked, "localhost") == "inside"
    assert (mocks.seen, mocks.asked) == ([], [])
    assert greeting(daemon.create(), "allowed.test") == PUBLIC

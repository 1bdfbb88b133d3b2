"""How allowed connections behave, how many there can be, and what is recorded of them."""

import random
import socket
import time

import pytest

from support import available_identities, covers, sh, usage, wait_until
from support.mocks import GREETER_PORT, REFUSED, dial, greeting, wait_for_listener
from support.world import LINK_LOCAL, OTHER_PUBLIC, PUBLIC, serving

pytestmark = pytest.mark.filterwarnings("ignore::modal.exception.DeprecationError")

MAX_CONNECTIONS = 1024


def attempts(daemon, sb) -> list[tuple[str, int, bool, str]]:
    record = daemon.explain(sb)
    return [
        (row["host"], row["port"], row["allowed"], row["rule"]) for row in record["connections"]
    ]


def test_a_server_can_speak_first_and_answer_after_a_half_close(sb):
    with dial(sb, PUBLIC) as connection, connection.makefile() as replies:
        assert replies.readline() == f"{PUBLIC}\n"
        connection.sendall(b"hello\n")
        connection.shutdown(socket.SHUT_WR)
        assert replies.read() == "hello\nbye\n"


def test_a_large_download_is_exact(sb, world):
    data = random.Random(1).randbytes(3 << 20)
    listener = world.outside.listen(PUBLIC)
    with serving(listener, lambda connection: connection.sendall(data)):
        process = sb.exec("nc", PUBLIC, str(listener.getsockname()[1]), text=False)
        assert process.stdout.read() == data


@pytest.mark.slow
def test_connections_survive_a_long_silence(world_daemons, world):
    # Longer than the proxy's keep-alive, and than the kernel remembers a half-closed connection.
    silence = 70
    sb = world_daemons(available_identities()[0]).create()

    def answer_late(connection: socket.socket) -> None:
        time.sleep(silence)
        connection.sendall(b"late")

    listener = world.outside.listen(PUBLIC)
    with serving(listener, answer_late):
        command = f"nc {PUBLIC} {listener.getsockname()[1]}"
        idle, half_closed = (sb.exec("sh", "-c", command + end) for end in ("", " </dev/null"))
        assert (idle.stdout.read(), half_closed.stdout.read()) == ("late", "late")


def test_a_sandbox_reaches_neither_another_nor_its_tunnel(daemon):
    server = daemon.create("nc", "-ll", "-p", "7", "-e", "echo", "server", unencrypted_ports=[7])
    wait_for_listener(server, GREETER_PORT)
    address = sh(server, "ip -4 -o address show scope global").out.split()[3].split("/")[0]
    assert greeting(server, address) == "server"

    other, (tunnel_host, tunnel_port) = daemon.create(), server.tunnels()[7].tcp_socket
    assert greeting(other, address) == REFUSED
    assert greeting(other, tunnel_host, tunnel_port) == REFUSED
    assert greeting(other, "host.sandlot.internal", tunnel_port) == REFUSED


@pytest.mark.slow
def test_endless_connections_hit_a_cap_and_starve_no_other_sandbox(daemon, world):
    greedy, neighbour = daemon.create(), daemon.create()
    # Never accepted, the connections stay open in the listener's queue.
    with world.outside.listen(OTHER_PUBLIC) as listener:
        port = listener.getsockname()[1]
        hold = f"nc {OTHER_PUBLIC} {port} -e sleep 600 >/dev/null 2>&1"
        sh(greedy, f"for n in $(seq {MAX_CONNECTIONS + 1}); do {hold} & done")
        refusal = (OTHER_PUBLIC, port, False, "too many open connections")
        wait_until(lambda: refusal in attempts(daemon, greedy), "the cap")
        assert greeting(greedy, PUBLIC) != PUBLIC
        assert greeting(neighbour, PUBLIC) == PUBLIC
    wait_until(lambda: greeting(greedy, PUBLIC) == PUBLIC, "room for a connection")


def test_networking_adds_no_process(world, host):
    daemon = world.serve(host)
    # The launcher, and the spare, which is replaced in the background.
    count = 2
    for options in ({"block_network": True}, {"block_network": True}, {"unencrypted_ports": [80]}):
        greeting(daemon.create(**options), "allowed.test")
        count += 1
        wait_until(lambda count=count: len(usage.descendants(daemon.pid)) == count, timeout=30)


def test_each_attempt_is_on_record_with_the_rule_that_decided(daemon):
    sb = daemon.create(outbound_cidr_allowlist=["203.0.113.0/24", LINK_LOCAL])
    for address in (PUBLIC, OTHER_PUBLIC, LINK_LOCAL, PUBLIC):
        greeting(sb, address)
    expected = [
        (PUBLIC, GREETER_PORT, True, "allowlist entry 203.0.113.0/24"),
        (OTHER_PUBLIC, GREETER_PORT, False, "not in the sandbox's allowlist"),
        (LINK_LOCAL, GREETER_PORT, False, "link-local address"),
    ]
    assert attempts(daemon, sb) == expected
    sb.terminate(wait=True)
    assert attempts(daemon, sb) == expected


def test_attempts_under_block_network_are_on_record(daemon):
    sb = daemon.create("sh", "-c", f"nc {PUBLIC} 80; nc allowed.test 80", block_network=True)
    sb.wait()
    assert attempts(daemon, sb) == [
        (PUBLIC, 80, False, "block_network"),
        ("allowed.test", 53, False, "block_network"),
    ]


@covers("Sandbox.events", evidence="sdk")
def test_attempts_are_events(sb):
    greeting(sb, PUBLIC)
    greeting(sb, LINK_LOCAL)
    events = repr(list(sb.events.fetch()))
    assert PUBLIC in events and LINK_LOCAL in events

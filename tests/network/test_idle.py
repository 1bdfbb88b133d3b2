"""An idle sandbox's init holds its network's sockets, and hands them back when they are needed."""

import contextlib
import os
import resource
from pathlib import Path

import pytest

from support import available_identities, sh, usage, wait_until
from support.mocks import GREETER_PORT, REFUSED, greeting
from support.world import OTHER_PUBLIC, PUBLIC

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::modal.exception.DeprecationError"),
]


def read_those_left(read, paths):
    """Processes end and descriptors close between the listing of /proc and the reading."""
    for path in paths:
        with contextlib.suppress(OSError):
            yield read(path)


def wait_for_handover(daemon) -> None:
    """Until the daemon holds none of the sockets on which its sandboxes' DNS queries arrive."""

    def holds_one() -> bool:
        tables = [Path(f"/proc/{pid}/net/udp") for pid in usage.descendants(daemon.pid)[1:]]
        texts = read_those_left(Path.read_text, tables)
        rows = [row.split() for text in texts for row in text.splitlines()[1:]]
        resolvers = {f"socket:[{row[9]}]" for row in rows if row[1].endswith(f":{65053:X}")}
        assert resolvers
        links = Path(f"/proc/{daemon.pid}/fd").iterdir()
        return not resolvers.isdisjoint(read_those_left(os.readlink, links))

    wait_until(lambda: not holds_one(), "the hand-over", timeout=30)


def test_an_idle_sandbox_takes_three_descriptors_of_the_daemon(world, host):
    daemon = world.serve(host)

    def add_idle(count: int) -> None:
        for _ in range(count):
            sh(sandbox := daemon.create(), "true")
            sandbox.detach()
        wait_for_handover(daemon)

    add_idle(1)
    # The SDK's own connections are a few more or fewer.
    bound = usage.descriptors(daemon.pid) + 10 * 3 + 5
    add_idle(10)
    wait_until(lambda: usage.descriptors(daemon.pid) < bound, "the others to close", timeout=30)


def test_an_idle_network_connects_resolves_records_and_takes_a_new_policy(world, host, mocks):
    daemon, mocks.answers["idle.test"] = world.serve(host), [PUBLIC]
    sb = daemon.create(outbound_cidr_allowlist=[PUBLIC])
    sh(sb, "true")
    for target, expected in [(PUBLIC, PUBLIC), ("idle.test", PUBLIC), (OTHER_PUBLIC, REFUSED)]:
        wait_for_handover(daemon)
        assert greeting(sb, target) == expected
    rows = daemon.explain(sb)["connections"]
    assert (OTHER_PUBLIC, GREETER_PORT) in [(row["host"], row["port"]) for row in rows]

    wait_for_handover(daemon)
    sb._experimental_set_outbound_network_policy(outbound_cidr_allowlist=[OTHER_PUBLIC])
    assert (greeting(sb, PUBLIC), greeting(sb, OTHER_PUBLIC)) == (REFUSED, OTHER_PUBLIC)


@pytest.mark.parametrize("identity", available_identities()[:1], ids=str)
def test_traffic_waits_while_the_daemon_is_out_of_descriptors(world, host):
    daemon = world.serve(host)
    sb = daemon.create()
    script = f"echo; read go; nc {PUBLIC} {GREETER_PORT} </dev/null | head -1"
    client = sb.exec("sh", "-c", script, bufsize=1)
    lines = iter(client.stdout)
    next(lines)
    wait_for_handover(daemon)

    connections = Path(f"/proc/{usage.descendants(daemon.pid)[-1]}/net/tcp")
    limit = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (3, limit[1]))
    try:
        client.stdin.write("go\n")
        client.stdin.drain()
        wait_until(lambda: len(connections.read_text().splitlines()) > 2, "the connection")
    finally:
        resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, limit)
    assert next(lines) == f"{PUBLIC}\n"

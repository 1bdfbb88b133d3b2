"""Sandboxes come and go, and the daemon stays the same size. `make soak` raises SOAK_CYCLES."""

import os
import time
from contextlib import closing

import pytest

from support import usage
from support.thin import ThinGateway

CYCLES = int(os.environ.get("SOAK_CYCLES", 300))
# 300 fill the list of recently ended sandboxes, and 1,000 the database's cache as well.
WARM_UP = max(300, CYCLES // 10)
# The allocator's own drift. Over 10,000 cycles it is what a leak of 420 bytes in each would be.
MEMORY_SLACK_KIB = 4096
# Longer than the daemon keeps a spare thread.
SETTLING_SECONDS = 12


def held(daemon) -> dict[str, int]:
    (daemon_id,) = usage.daemon_ids(daemon.home)
    return {
        "descriptors": usage.descriptors(daemon.pid),
        "threads": usage.status(daemon.pid, "Threads"),
        "processes": len(usage.descendants(daemon.pid)),
        "cgroups": len(usage.cgroups(daemon_id)),
        "mounts": len(usage.mounts(daemon.pid, daemon.home)),
        "scratch entries": usage.scratch_entries(daemon.home),
        "memory": usage.status(daemon.pid, "RssAnon"),
    }


def cycle(daemon, count: int) -> None:
    with closing(ThinGateway(daemon)) as client:
        for number in range(count):
            sandbox_id = client.create()
            script = f"echo {number} > /file; cat /file"
            assert client.exec(sandbox_id, "sh", "-c", script) == f"{number}\n"
            client.terminate(sandbox_id)


@pytest.mark.slow
@pytest.mark.timeout(600 + CYCLES)
def test_cycles_of_create_exec_and_terminate_leave_the_daemon_as_it_was(host):
    daemon = host.serve("--pids-limit", 256)
    cycle(daemon, WARM_UP)
    time.sleep(SETTLING_SECONDS)
    before = held(daemon)
    allowed = before | {"memory": before["memory"] + MEMORY_SLACK_KIB}
    cycle(daemon, CYCLES)

    # The daemon's periodic tidying borrows threads too, so one reading is not enough.
    deadline = time.monotonic() + 5 * SETTLING_SECONDS
    while True:
        after = held(daemon)
        grown = {what: count for what, count in after.items() if count > allowed[what]}
        if not grown or time.monotonic() > deadline:
            break
        time.sleep(1)
    print(f"before {CYCLES} cycles: {before}\nafter: {after}")
    assert grown == {}

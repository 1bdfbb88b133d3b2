"""The isolation and limit tests again, on Debian's stock kernel with cgroup v2 and systemd.

Also what only a machine of our own can show: how sandlot gets its cgroup, and a host out of memory.
"""

import json
import shlex
from functools import cache

import modal
import pytest

import test_limits
from support import Identity, sh
from support.calls import call, with_calls
from support.guest import MEMORY_MIB, Guest, GuestHost
from test_isolation import *  # noqa: F403
from test_limits import (  # noqa: F401
    ending,
    neighbour,
    overrun,
    test_a_cpu_limit_throttles_and_a_request_is_a_weight,
    test_a_sandbox_sees_its_limits_and_cannot_lift_them,
    test_fork_fails_at_the_process_limit_and_the_sandbox_lives,
    test_passing_the_memory_limit_ends_the_whole_sandbox,
    test_writes_past_the_disk_limit_get_enospc,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600, func_only=True)]


@pytest.fixture(scope="module")
def guest():
    with Guest() as guest:
        yield guest


@pytest.fixture(scope="module")
def hosts(guest):
    return cache(lambda identity: GuestHost(guest, identity))


@pytest.fixture(scope="module")
def daemons(hosts):
    return cache(lambda identity: hosts(identity).serve())


@pytest.fixture(params=[Identity.ROOT, Identity.SINGLE], ids=str)
def identity(request):
    return request.param


@pytest.fixture
def identity_daemon(daemons, identity):
    yield daemons(identity).use()
    daemons(identity).end_test()


@pytest.fixture
def new_host(hosts):
    """Lends an account's one home, and stops the daemons that the test starts on it."""
    before = {}

    def lend(identity):
        before.setdefault(hosts(identity), len(hosts(identity).daemons))
        return hosts(identity)

    yield lend
    for host, count in before.items():
        while len(host.daemons) > count:
            host.daemons.pop().stop()


def test_shared_memory_counts_and_the_page_cache_does_not(daemons):
    daemon = daemons(Identity.ROOT)
    test_limits.test_shared_memory_counts_and_the_page_cache_does_not(daemon, None)
    daemon.end_test()


def test_doctor_finds_that_every_limit_works(new_host):
    test_limits.test_doctor_finds_that_every_limit_works(new_host, Identity.SINGLE)


@pytest.mark.parametrize("identity", Identity, ids=str)
def test_the_daemon_leaves_a_shared_session_for_a_scope_or_uses_the_parent_given(identity_daemon):
    def group_of(process):
        return identity_daemon.run("sh", "-c", f"cat /proc/{process}/cgroup").out.strip()

    pid = identity_daemon.pid
    own, shells = group_of(pid), group_of(f"$(cut -d' ' -f4 /proc/{pid}/stat)")
    if identity_daemon.identity == Identity.SINGLE:
        assert own == shells and own.endswith("/shell")
    else:
        assert "/session-" in shells
        assert "/sandlot-" in own and own.endswith(".scope/sandlot-daemon")
        assert ("/user@" in own) == (identity_daemon.identity == Identity.SUBORDINATE)


def test_limits_hold_in_a_users_own_scope(daemons):
    daemon = daemons(Identity.SUBORDINATE)
    sandbox = daemon.create(cpu=(1, 1))
    assert sh(sandbox, "cd /sys/fs/cgroup; cat cpu.max pids.max").out == "100000 100000\n4096\n"
    assert overrun(daemon) == (137, "memory_limit")
    daemon.end_test()


def test_a_scope_keeps_the_limits_of_the_group_that_the_daemon_left(guest, hosts):
    inside = "cat /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/../sandlot-*/memory.max"
    run = hosts(Identity.ROOT).script("run", "--", "sh", "-c", inside, without_cgroup=True)
    limited = guest.sh(f"systemd-run --quiet --scope -p MemoryMax=300M {run}")
    # The other is the daemon's own leaf.
    assert sorted(limited.out.split()) == [str(300 << 20), "max"]


def test_with_no_cgroup_a_limit_is_refused_with_the_fix_and_the_rest_works(guest, new_host):
    host = new_host(Identity.SINGLE)
    daemon = host.serve(without_cgroup=True)
    with pytest.raises(modal.exception.Error, match=r"cannot enforce a memory.*--cgroup-parent"):
        daemon.create(memory=(32, 32))
    assert sh(daemon.create(memory=32), "echo fine").out == "fine\n"

    doctor = guest.sh(host.script("doctor", "--json", without_cgroup=True), check=False)
    checks = {check["name"]: check for check in json.loads(doctor.out)["checks"]}
    assert (doctor.code, checks["sandbox"]["status"], checks["cpu"]["status"]) == (
        1,
        "ok",
        "failed",
    )
    assert "--cgroup-parent" in checks["cpu"]["fix"]


def test_without_a_session_bus_the_fix_names_the_package(guest, new_host):
    doctor = new_host(Identity.SINGLE).script("doctor", without_cgroup=True)
    hidden = f"mount -t tmpfs none /usr/lib/systemd/user; {doctor}"
    said = guest.sh(f"unshare --mount sh -c {shlex.quote(hidden)}", check=False).out
    assert "Fix: Install the dbus-user-session package" in said


def test_under_yama_another_execs_process_can_be_traced(guest, daemons):
    daemon, scope = daemons(Identity.SUBORDINATE), "/proc/sys/kernel/yama/ptrace_scope"
    guest.sh(f"echo 1 >{scope}")
    try:
        box = with_calls(daemon.create())
        child = sh(box, "sleep 600 >/dev/null 2>&1 & echo $!").out.strip()
        assert (call(box, f"trace {child}"), call(box, "trace 1")) == ("ok", "EPERM")
    finally:
        guest.sh(f"echo 0 >{scope}")
    daemon.end_test()


def test_a_folder_is_renamed_and_cpu_shares_is_written(daemons):
    daemon = daemons(Identity.SUBORDINATE)
    box, shares = with_calls(daemon.create(cpu=0.5)), "/sys/fs/cgroup/cpu/cpu.shares"
    assert call(box, "rename /etc /moved") == "ok"
    script = f"cat {shares}; echo 2048 >{shares}; cat {shares} /sys/fs/cgroup/cpu.weight"
    assert sh(box, script).out.split() == ["512", "2048", "50"]
    daemon.end_test()


@pytest.mark.parametrize("identity", [Identity.ROOT], ids=str)
def test_when_the_host_runs_out_of_memory_a_sandbox_goes_and_the_daemon_stays(identity_daemon):
    greedy, modest = identity_daemon.create(), identity_daemon.create()
    assert sh(modest, "cat /proc/self/oom_score_adj").out == "1000\n"
    hog = f"dd if=/dev/zero bs={MEMORY_MIB // 3}M count=1 | sleep 600"
    script = f"for i in 1 2 3 4; do {hog} & done; wait"
    with pytest.raises(modal.exception.ConflictError):
        greedy.exec("sh", "-c", script).wait()
    assert ending(greedy) == (137, "memory_contention")
    assert sh(modest, "echo fine").out == "fine\n"

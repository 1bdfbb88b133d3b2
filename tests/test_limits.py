"""Limits that the kernel enforces while a neighbour carries on, in each identity mode.

tests/guest runs these on cgroup v2 too. Every hog is bounded by its own count.
"""

import json

import modal
import pytest

from support import Identity, covers, hog, sh, sleeper, wait_until

MIB = 1 << 20


def shown(sandbox, on_v1, on_v2):
    """The first word of a file in the sandbox's own view of its cgroup."""
    script = f"cd /sys/fs/cgroup; cat {on_v1} 2>/dev/null || cat {on_v2}"
    return sh(sandbox, script).out.split()[0]


def ending(sandbox):
    return sandbox.poll(), sandbox.status().termination_reason.value


def overrun(daemon, script=None, **options):
    """How a sandbox of 32 MiB has ended, by the time that the exec which overran it fails."""
    sandbox = daemon.create(**({"memory": (32, 32)} | options))
    sandbox.wait_until_ready()
    with pytest.raises(modal.exception.ConflictError, match="memory limit"):
        sandbox.exec("sh", "-c", script or hog(64)).wait()
    return ending(sandbox)


@pytest.fixture
def neighbour(identity_daemon):
    sandbox = identity_daemon.create()
    process = sleeper(sandbox)
    yield sandbox
    assert (process.poll(), sh(sandbox, "echo fine").out) == (None, "fine\n")


@covers("Sandbox.create(memory=)", evidence="docs sdk")
def test_passing_the_memory_limit_ends_the_whole_sandbox(identity_daemon, neighbour):
    sh(identity_daemon.create(memory=(32, 32)), hog(16))
    sh(identity_daemon.create(memory=32), hog(64))
    assert overrun(identity_daemon, f"{hog(64)}; sleep 600") == (137, "memory_limit")


def test_shared_memory_counts_and_the_page_cache_does_not(identity_daemon, neighbour):
    sandbox = identity_daemon.create(memory=(32, 32))
    sh(sandbox, "dd if=/dev/zero of=/file bs=1M count=48")
    assert sandbox.poll() is None
    fill = "dd if=/dev/zero of=/dev/shm/file bs=1M count=64"
    assert overrun(identity_daemon, fill) == (137, "memory_limit")


@pytest.mark.slow
def test_the_memory_kill_is_the_same_100_times_out_of_100(daemon):
    assert [overrun(daemon) for _ in range(100)] == [(137, "memory_limit")] * 100


def test_a_sandbox_sees_its_limits_and_cannot_lift_them(identity_daemon):
    sandbox = identity_daemon.create(memory=(32, 48), cpu=(0.5, 0.5))
    assert shown(sandbox, "memory/memory.limit_in_bytes", "memory.max") == str(48 * MIB)
    assert shown(sandbox, "cpu/cpu.cfs_quota_us", "cpu.max") == "50000"
    assert shown(sandbox, "pids/pids.max", "pids.max") == "4096"
    assert sh(sandbox, "grep -E 'MemTotal|SwapTotal' /proc/meminfo").out.split() == [
        *("MemTotal:", str(48 * 1024), "kB"),
        *("SwapTotal:", "0", "kB"),
    ]
    lift = "cd /sys/fs/cgroup; cd pids 2>/dev/null; echo 5000 >pids.max"
    assert "Read-only" in sh(sandbox, lift, check=False).err

    total = ("grep", "MemTotal", "/proc/meminfo")
    only_a_request = identity_daemon.create(memory=32)
    assert only_a_request.exec(*total).stdout.read() == identity_daemon.run(*total).out


@covers("Sandbox.create(cpu=)", evidence="docs sdk")
def test_a_cpu_limit_throttles_and_a_request_is_a_weight(identity_daemon, neighbour):
    def throttled_periods(sandbox):
        stat = "cd /sys/fs/cgroup; cd cpu 2>/dev/null; grep nr_throttled cpu.stat"
        return int(sh(sandbox, stat).out.split()[1])

    limited, free = identity_daemon.create(cpu=(0.125, 0.125)), identity_daemon.create(cpu=2)
    spinner = limited.exec("sh", "-c", "while :; do :; done", timeout=300)
    wait_until(lambda: throttled_periods(limited) >= 3, "throttling")
    sh(free, "(while :; do :; done) & sleep 0.3; kill $!")
    assert (throttled_periods(free), spinner.poll()) == (0, None)
    assert shown(free, "cpu/cpu.shares", "cpu.weight") in ("2048", "200")


def test_fork_fails_at_the_process_limit_and_the_sandbox_lives(new_host, identity):
    daemon = new_host(identity).serve("--pids-limit", 20)
    sandbox, other = daemon.create(), daemon.create()
    start = "for i in $(seq {}); do sleep 600 >/dev/null 2>&1 & done"

    assert "can't fork" in sh(sandbox, start.format(40), check=False).err
    sh(other, start.format(10))
    # An exec still starts, so it can make room.
    assert sandbox.exec("killall", "sleep").wait() == 0
    wait_until(lambda: sh(sandbox, "true | true", check=False).code == 0, "room for a fork")


def test_writes_past_the_disk_limit_get_enospc(new_host, identity):
    daemon = new_host(identity).serve("--disk-limit", "16MiB")
    sandbox, other = daemon.create(), daemon.create()
    write = "dd if=/dev/zero of=/file bs=1M count={}"

    assert "No space left" in sh(sandbox, write.format(32), check=False).err
    assert int(sh(sandbox, "df -k / | tail -n 1").out.split()[1]) <= 16 * 1024
    sh(other, write.format(8))
    sh(sandbox, f"rm /file; {write.format(8)}; echo kept >/note")

    restored = daemon.create(image=sandbox.snapshot_filesystem())
    assert sh(restored, "cat /note").out == "kept\n"


def test_a_disk_in_memory_is_warned_about(new_host, identity):
    daemon = new_host(identity).serve("--disk-limit", "16MiB")
    script = """
        import modal
        app = modal.App.lookup("disk", create_if_missing=True)
        modal.Sandbox.create("true", app=app, image=modal.Image.from_registry("test-busybox"))
    """
    said = daemon.python(script).err + daemon.log()
    assert ("keeps its files in memory" in said) == (identity != Identity.ROOT)


def test_enforce_requests_makes_a_request_a_limit(host):
    daemon = host.serve("--enforce-requests")
    assert shown(daemon.create(cpu=0.25), "cpu/cpu.cfs_quota_us", "cpu.max") == "25000"
    assert overrun(daemon, memory=32) == (137, "memory_limit")


def test_past_max_sandboxes_create_fails_until_one_ends(host):
    daemon = host.serve("--max-sandboxes", 1)
    first = daemon.create()
    with pytest.raises(modal.exception.ResourceExhaustedError, match="max-sandboxes"):
        daemon.create()
    first.terminate(wait=True)
    sh(daemon.create(), "true")


def test_doctor_finds_that_every_limit_works(new_host, identity):
    checks = json.loads(new_host(identity).cli("doctor", "--json").out)["checks"]
    states = {check["name"]: check["status"] for check in checks}
    assert states == {
        "namespaces": "ok",
        "users": "limited" if identity == Identity.SINGLE else "ok",
        "sandbox": "ok",
        "network": "ok",
        "memory": "ok",
        "cpu": "ok",
        "pids": "ok",
        "disk": "ok" if identity == Identity.ROOT else "limited",
    }

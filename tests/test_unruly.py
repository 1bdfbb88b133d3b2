"""Workloads that misbehave. Each still ends and is cleaned up, and its neighbour keeps answering.

Every loop is bounded by its own count, as well as by the limit that it runs into.
"""

import os

import modal
import pytest

from support import BUSYBOX, busybox_tar, processes_with, sh, sleeper, unique, wait_until

pytestmark = pytest.mark.slow


def leftovers(daemon, sandbox):
    """The sandbox's cgroups, and the folders of its files."""
    name = f"{sandbox.object_id}-*"
    found = daemon.run("find", "/sys/fs/cgroup", daemon.home, "-name", name, "-prune", check=False)
    return found.out.split()


def assert_ends_cleanly(daemon, sandbox):
    word = unique()
    sandbox.exec("sh", "-c", "read line", word)
    wait_until(lambda: processes_with(word), "its process")
    assert leftovers(daemon, sandbox)
    neighbour = daemon.create()
    assert sh(neighbour, "echo before").out == "before\n"

    sandbox.terminate(wait=True)
    assert not processes_with(word)
    wait_until(lambda: not leftovers(daemon, sandbox), "the sandbox to be cleaned up")
    assert sh(neighbour, "echo after").out == "after\n"


def test_a_fork_loop_stops_at_the_limit(new_host, identity):
    daemon = new_host(identity).serve("--pids-limit", 64)
    sandbox = daemon.create()
    loop = "f() { [ $1 -lt 8 ] && { f $(($1 + 1)) & f $(($1 + 1)) & }; exec sleep 600; }; f 0"
    process = sandbox.exec("sh", "-c", loop, bufsize=1)
    assert any("can't fork" in line for line in process.stderr)
    assert_ends_cleanly(daemon, sandbox)


def test_output_past_the_limit_ends_the_sandbox_with_the_reason(host):
    daemon = host.serve("--output-limit", "8MiB")
    sandbox, neighbour = daemon.create(), daemon.create()
    assert len(sh(neighbour, "yes | head -c 4000000").out) == 4_000_000

    with pytest.raises(modal.exception.ConflictError, match="--output-limit"):
        sandbox.exec("sh", "-c", "yes | head -c 100000000").wait()
    wait_until(lambda: not leftovers(daemon, sandbox), "the sandbox to be cleaned up")
    assert sh(neighbour, "echo fine").out == "fine\n"


def test_ignored_signals_and_stopped_processes_do_not_hold_off_the_end(identity_daemon):
    deaf = "trap '' HUP INT QUIT TERM; setsid sh -c 'kill -STOP $$' & echo deaf; sleep 600"
    sandbox = identity_daemon.create("sh", "-c", deaf)
    assert next(iter(sandbox.stdout)) == "deaf\n"
    assert_ends_cleanly(identity_daemon, sandbox)


def test_killing_everything_reaches_only_the_sandboxs_own_processes(identity_daemon):
    sandbox, neighbour = identity_daemon.create(), identity_daemon.create()
    own, other = sleeper(sandbox), sleeper(neighbour)
    sh(sandbox, "grep -q sandlot-agent /proc/1/cmdline && kill -9 -1")
    assert (own.wait(), other.poll(), sandbox.poll()) == (137, None, None)
    assert_ends_cleanly(identity_daemon, sandbox)


def test_very_deep_and_unreadable_folders_are_removed(identity_daemon):
    sandbox = identity_daemon.create()
    # No path may be this long, so the tree grows from the top: 25 rounds of 100 levels.
    script = """
        set -e; cd /tmp; chain=$(printf 'd/%.0s' $(seq 100)); mkdir deep
        for round in $(seq 25); do mkdir -p new/$chain; mv deep new/$chain; mv new deep; done
        mkdir -p closed/inner; touch closed/inner/file; chown -R user closed; chmod -R 0 closed
    """
    sh(sandbox, script)
    assert_ends_cleanly(identity_daemon, sandbox)


def test_a_full_disk_under_the_home_is_survived(new_host):
    # In a mount namespace of the daemon's own, its home is a small tmpfs.
    prepare = """
        set -e; mkdir "$SANDLOT_HOME"; mount -t tmpfs -o size=96m,mode=700 home "$SANDLOT_HOME"
        "$1" image import test-busybox busybox.tar >&2; exec "$@"
    """
    privilege = [] if os.geteuid() == 0 else ["--map-root-user"]
    wrap = ["unshare", "--mount", *privilege, "sh", "-c", prepare, "sh"]
    host = new_host(busybox=False, wrap=wrap)
    host.write("busybox.tar", busybox_tar())
    script = """
        import time
        import modal

        app = modal.App.lookup("full", create_if_missing=True)
        image = modal.Image.from_registry("test-busybox")

        def output(sandbox, script):
            return sandbox.exec("sh", "-c", script).stdout.read()

        filler, neighbour = (modal.Sandbox.create(app=app, image=image) for _ in range(2))
        assert output(neighbour, "echo before") == "before\\n"
        assert "No space left" in output(filler, "dd if=/dev/zero of=/f bs=1M count=128 2>&1")
        assert output(neighbour, "echo during") == "during\\n"
        assert filler.terminate(wait=True) == 137
        while output(neighbour, "head -c 9000000 /dev/zero >/f && echo room") != "room\\n":
            time.sleep(0.05)
        print(output(modal.Sandbox.create(app=app, image=image), "echo after"), end="")
    """
    assert host.run_python(script).out == "after\n"


def test_a_sidecars_output_counts_towards_no_limit(host):
    daemon = host.serve("--output-limit", "8MiB")
    sb, image = daemon.create(), modal.Image.from_registry(BUSYBOX).build(daemon.app())
    script = "yes | head -c 20000000; echo the end"
    sidecar = sb._experimental_sidecars.create("sh", "-c", script, name="loud", image=image)
    sidecar.wait()
    assert (sidecar.poll(), sh(sb, "echo alive").out) == (0, "alive\n")
    # The last of its output may still be in the pipe when it exits.
    wait_until(lambda: "y\nthe end\n" in daemon.cli("logs").out, "the end of the output")
    assert "bytes dropped here]" in daemon.cli("logs").out

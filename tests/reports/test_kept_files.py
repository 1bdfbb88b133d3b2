"""`sandlot shell`, `cp` and `diff`, on running sandboxes and on the files that ended ones leave."""

import json
import os
import time

import modal
import pytest

from support import BUSYBOX, busybox_tar, sh, unique, wait_until
from support.images import from_registry
from support.terminal import Terminal

WORK = """
    mkdir out && echo result > out/log && chown 1000 out/log && chmod 600 out/log
    rm /bin/wget; echo more >> /etc/passwd; rm -r /app/old && mkdir /app/old && touch /app/old/b
"""
CHANGES = """\
C /app
C /app/old
D /app/old/a
C /app/old/b
A /app/out
A /app/out/log
C /bin
D /bin/wget
C /etc
C /etc/passwd
"""


def image():
    base = from_registry().run_commands("mkdir -p /app/old; touch /app/old/a /app/old/b")
    return base.env({"OWN": "image"}).workdir("/app")


def fail(sb) -> None:
    sh(sb, "exit 3", check=False)
    sb.terminate(wait=True)


def test_a_failed_sandbox_can_be_entered_copied_from_and_compared_with_no_daemon(
    new_host, identity
):
    host = new_host(identity)
    daemon = host.serve()
    volume = modal.Volume.from_name(unique(), create_if_missing=True)
    sb = daemon.create(image=image(), name="worker", env={"KEY": "x"}, volumes={"/v": volume})
    sh(sb, WORK + "echo data > /v/data")
    assert daemon.cli("diff").out == CHANGES
    fail(sb)
    assert daemon.cli("diff", "worker").out == CHANGES
    daemon.stop()

    assert host.cli("diff").out == CHANGES
    look = "pwd; cat out/log /v/data; env | cut -d= -f1 | sort | xargs; touch /new; exit 7"
    result = host.cli("shell", "worker", "--", "sh", "-c", look, check=False)
    assert (result.code, result.out) == (7, "/app\nresult\nHOME OWN PATH PWD SHLVL\n")
    assert "no volumes and no network" in result.err and "/v/data" in result.err
    host.cli("cp", "worker:out/log", copy := host.home / "copy")
    assert copy.read_text() == "result\n"
    assert host.cli("diff").out == CHANGES
    assert len(json.loads(host.cli("ps", "--all", "--json").out)) == 1
    assert list((host.home / "daemons").iterdir()) == []


def test_a_shell_in_a_running_sandbox_leaves_no_trace_in_its_record(host):
    daemon = host.serve(
        "--faults", host.write("f.toml", "[[rule]]\nterminate='preempted'\nat_exec=1")
    )
    sb = daemon.create(env={"KEY": "x"})
    script = "tr a-z A-Z; echo $KEY >&2; seq 200000 | tail -n 100000; sleep 600 & exit 4"
    result = daemon.cli("shell", "--", "sh", "-c", script, input="quiet\n", check=False)
    assert (result.code, result.err) == (4, "x\n")
    assert result.out.split() == ["QUIET", *map(str, range(100001, 200001))]
    record = daemon.explain(sb)
    assert (record["execs"], record["failed"], record["state"]) == ([], False, "ready")
    missing = daemon.cli("shell", "--", "no-such-program", check=False)
    assert missing.code == 1 and "no-such-program" in missing.err


def test_a_shell_on_a_terminal_takes_keys_and_follows_the_window(daemon, sb):
    sh(sb, "touch /mark")
    command = daemon.host.command("shell", sb.object_id)
    with Terminal(command, daemon.env, daemon.host.folder) as terminal:
        terminal.shows("# ")
        terminal.type("ls /ma*; stty size; sleep 600")
        terminal.shows("/mark\n50 120")
        wait_until(lambda: "\nsleep 600\n" in sh(sb, "ps -o args").out, "the sleep")
        terminal.press("C-c")
        terminal._tmux("resize-window", "-x", 90, "-y", 30)
        terminal.type("until [ \"$(stty size)\" = '30 90' ]; do sleep 0.1; done; exit 5")
        terminal.shows("[exit 5]")


@pytest.mark.parametrize(
    ("keep", "kept"), [("failed", [False, True]), ("all", [True, True]), ("none", [False, False])]
)
def test_keep_says_whose_files_stay(host, keep, kept):
    daemon = host.serve("--keep", keep)
    sandboxes = [daemon.create("sh", "-c", f"touch /made; exit {code}") for code in (0, 1)]
    for sb, is_kept in zip(sandboxes, kept, strict=True):
        sb.wait()
        result = daemon.cli("diff", sb.object_id, check=False)
        assert (result.code, result.out) == ((0, "A /made\n") if is_kept else (1, ""))
        assert is_kept or ("--keep" in result.err and "sandlot logs" in result.err)


def test_files_are_kept_by_a_rename_or_else_by_a_copy(host, tmp_path):
    (tmp_path / "local").write_text("mine")
    for options in ([], ["--disk-limit", "16MiB"]):
        daemon = host.serve(*options)
        sb = daemon.create(image=from_registry().add_local_file(tmp_path / "local", "/local"))
        sh(sb, "echo kept > /made")
        before = [path.stat().st_ino for path in host.home.glob("daemons/**/upper/made")]
        fail(sb)
        daemon.stop()
        assert host.cli("shell", "--", "cat", "/made", "/local").out == "kept\nmine"
        [kept] = host.home.glob(f"kept*/{sb.object_id}/*/made")
        assert options or before == [kept.stat().st_ino]


def test_cp_writes_nowhere_but_its_destination(daemon, sb, tmp_path):
    outside, into = tmp_path / "outside", tmp_path / "into"
    outside.mkdir(), into.mkdir()
    sh(
        sb,
        f"""mkdir -p /d/sub {outside}; cd /d; echo inner > {outside}/file; ln -s {outside} link
        ln -s ../../.. sub/up; echo x > tool; chmod 6755 tool; ln tool twin; mkfifo fifo
        touch "$(printf 'new\\nline')"; truncate -s 1G sparse; echo end >> sparse""",
    )
    daemon.cli("cp", f"{sb.object_id}:/d", into)
    copy = into / "d"
    assert sorted(os.listdir(copy)) == ["link", "new\nline", "sparse", "sub", "tool", "twin"]
    assert (os.readlink(copy / "link"), (copy / "tool").stat().st_mode & 0o7777) == (
        str(outside),
        0o755,
    )
    sparse = (copy / "sparse").stat()
    assert sparse.st_size == (1 << 30) + 4 and sparse.st_blocks < 10_000
    assert r"A /d/new\nline" in daemon.cli("diff", sb.object_id).out

    for source, destination, advice in [
        ("/d/tool", copy / "link", "is a link"),
        ("/d", into, "remove what is there"),
        ("/nowhere", into, "No such file"),
        ("/dev/zero", into, "neither a regular file"),
    ]:
        refused = daemon.cli("cp", f"{sb.object_id}:{source}", destination, check=False)
        assert refused.code == 1 and advice in refused.err
    # A link in the source's own path is the sandbox's, and leads to its files.
    daemon.cli("cp", f"{sb.object_id}:/d/link/file", into)
    assert (into / "file").read_text() == "inner\n"
    assert (os.listdir(outside), sorted(os.listdir(into))) == ([], ["d", "file"])


def test_old_files_are_pruned_and_a_removed_image_is_named(host):
    daemon = host.serve()
    old, new = (daemon.create("sh", "-c", "touch /made; exit 1") for _ in range(2))
    old.wait(), new.wait()
    daemon.stop()
    [folder] = host.home.glob(f"kept*/{old.object_id}")
    os.utime(folder, (time.time() - 73 * 3600,) * 2)
    daemon = host.serve()
    wait_until(lambda: not folder.exists(), "the old files to go")
    assert "3 days" in daemon.cli("diff", old.object_id, check=False).err
    assert daemon.cli("diff", new.object_id).out == "A /made\n"
    daemon.stop()
    host.cli("image", "remove", BUSYBOX)
    host.cli("image", "prune")
    assert "has been removed" in host.cli("diff", check=False).err


def test_a_fresh_daemon_leaves_only_what_it_was_told_to_keep(host):
    daemon = host.serve("--fresh")
    chosen, other = (daemon.create("sh", "-c", "echo said | tee /made; exit 1") for _ in range(2))
    chosen.wait(), other.wait()
    assert host.cli("shell", other.object_id, "--", "cat", "/made").out == "said\n"
    daemon.cli("keep", chosen.object_id)
    daemon.stop()
    assert [path.name for path in host.home.glob("*-v1/*")] == [chosen.object_id] * 2
    assert host.cli("shell", "--", "cat", "/made").out == "said\n"
    assert host.cli("logs").out.endswith("\nsaid\n")
    assert list((host.home / "daemons").iterdir()) == []


@pytest.mark.slow
def test_kept_files_go_when_the_disk_is_low(new_host):
    privilege = ["--map-root-user"] if os.geteuid() else []
    prepare = (
        'mkdir -p "$SANDLOT_HOME" && mount -t tmpfs -o size=64m none "$SANDLOT_HOME" && exec "$@"'
    )
    host = new_host(
        busybox=False, wrap=["unshare", "--mount", *privilege, "sh", "-c", prepare, "sh"]
    )
    program = f"""
        import modal, subprocess, os, sys, time
        def sandlot(*arguments):
            command = [os.environ["SANDLOT_BIN"], *arguments]
            return subprocess.run(command, capture_output=True, text=True)
        sandlot("image", "import", {BUSYBOX!r}, {str(host.write("busybox.tar", busybox_tar()))!r})
        app = modal.App.lookup("a", create_if_missing=True)
        image = modal.Image.from_registry({BUSYBOX!r})
        script = "head -c 30000000 /dev/zero > /f; false"
        first = modal.Sandbox.create("sh", "-c", script, app=app, image=image)
        first.wait()
        assert sandlot("diff", first.object_id).stdout == "A /f\\n"
        disk = os.statvfs(os.environ["SANDLOT_HOME"])
        size = disk.f_bavail * disk.f_frsize - 3_000_000
        second = modal.Sandbox.create(app=app, image=image)
        assert second.exec("sh", "-c", f"head -c {{size}} /dev/zero > /f").wait() == 0
        deadline = time.monotonic() + 60
        while "disk is low" not in sandlot("diff", first.object_id).stderr:
            assert time.monotonic() < deadline
            time.sleep(0.2)
    """
    host.run_python(program)

"""The store grows no faster than the work, frees what is unwanted, and keeps what is wanted."""

import json
import os
import sqlite3
import subprocess
import time
from contextlib import closing

import modal
import pytest
from modal.exception import NotFoundError

from support import BUSYBOX, sh, wait_until
from support.images import from_registry, listed, output, stored_layers, uncached

MIB = 1 << 20
ROLL = "cat /proc/sys/kernel/random/uuid > /rolled"


def stored_bytes(host) -> int:
    command = ["du", "--summarize", "--block-size=1", host.home / "images/trees"]
    # It fails on what the daemon removes meanwhile.
    return int(subprocess.run(command, capture_output=True, text=True).stdout.split()[0])


def write_and_snapshot(sandbox, name: object, size: int = MIB // 2, **options):
    sh(sandbox, f"head -c {size} /dev/urandom > /file-{name}")
    return sandbox.snapshot_filesystem(**options)


def files_in(daemon, snapshot) -> int:
    return int(output(daemon, modal.Image.from_id(snapshot.object_id), "ls /file-* | wc -l"))


@pytest.mark.slow
def test_a_series_of_snapshots_stores_each_file_once_and_goes_when_deleted(host):
    daemon = host.serve()
    sandbox, before = daemon.create(), stored_bytes(host)
    snapshots = [write_and_snapshot(sandbox, number) for number in range(40)]
    assert stored_bytes(host) - before < 22 * MIB

    for snapshot in snapshots[:10] + snapshots[11:20] + snapshots[21:]:
        modal.Image.objects.delete(snapshot.object_id)
    host.cli("image", "prune")
    snapshots.append(write_and_snapshot(sandbox, "last"))
    assert stored_bytes(host) - before < 22 * MIB
    assert [files_in(daemon, snapshots[at]) for at in (10, 20, 40)] == [11, 21, 41]

    for at in (10, 20, 40):
        modal.Image.objects.delete(snapshots[at].object_id)
    wait_until(lambda: stored_bytes(host) - before < MIB // 4, "the daemon to free the layers")
    assert files_in(daemon, sandbox.snapshot_filesystem()) == 41


@pytest.mark.slow
def test_a_series_longer_than_one_mount_opens_and_travels(host, new_host):
    daemon = host.serve()
    sandbox = daemon.create()
    for number in range(70):
        sh(sandbox, f"touch /file-{number}; rm -f /file-{number - 60}")
        last = sandbox.snapshot_filesystem()
    assert files_in(daemon, last) == 60
    host.cli("image", "save", "images.tar")
    other = new_host(busybox=False)
    other.cli("image", "load", host.folder / "images.tar")
    assert files_in(other.serve(), last) == 60


@pytest.mark.slow
def test_old_versions_of_a_rewritten_file_go_with_their_snapshots(host):
    sandbox, before, previous = host.serve().create(), stored_bytes(host), None
    for _ in range(15):
        snapshot = write_and_snapshot(sandbox, "same", 4 * MIB)
        if previous:
            modal.Image.objects.delete(previous.object_id)
        previous = snapshot
    wait_until(lambda: stored_bytes(host) - before < 25 * MIB, "the old versions to go")


@pytest.mark.slow
def test_the_daemon_frees_an_expired_snapshot_once_no_sandbox_runs_on_it(host):
    daemon, before = host.serve(), stored_layers(host)
    source = daemon.create()
    # It has to last until a sandbox has been made of it.
    snapshot = write_and_snapshot(source, 1, ttl=20)
    user = daemon.create(image=snapshot)
    wait_until(lambda: snapshot.object_id not in str(listed(host)), "the snapshot to expire")
    assert sh(user, "wc -c < /file-1").out == f"{MIB // 2}\n"
    user.terminate(wait=True)
    wait_until(lambda: stored_layers(host) == before, "the daemon to free the layer")


@pytest.mark.slow
def test_the_daemon_keeps_layers_that_the_index_merely_lacks(host):
    daemon = host.serve()
    lost = write_and_snapshot(daemon.create(), "lost")
    layers = stored_layers(host)
    with closing(sqlite3.connect(host.home / "images/index.db")) as index, index:
        index.execute("DELETE FROM images WHERE id = ?", [lost.object_id])
    modal.Image.objects.delete(write_and_snapshot(daemon.create(), "deleted").object_id)
    wait_until(lambda: len(stored_layers(host)) <= len(layers), "the daemon to free a layer")
    assert stored_layers(host) == layers


@pytest.mark.slow
def test_a_write_through_a_mapping_that_stays_open_reaches_the_next_snapshot(python_daemon):
    sandbox = python_daemon.create(image=modal.Image.debian_slim())
    script = """if True:
        import mmap, sys
        file = open("/mapped", "w+b"); file.truncate(1); page = mmap.mmap(file.fileno(), 1)
        for line in sys.stdin:
            page[0] = ord(line[0]); print(flush=True)
    """
    writer = sandbox.exec("python", "-c", script, bufsize=1)
    replies, snapshots = iter(writer.stdout), {}
    for letter in "abc":
        writer.stdin.write(f"{letter}\n")
        writer.stdin.drain()
        next(replies)
        # Past the tick of the clock in which a file's time proves nothing anyway.
        time.sleep(0.05)
        snapshots[letter] = sandbox.snapshot_filesystem()
    assert [output(python_daemon, it, "cat /mapped") for it in snapshots.values()] == [*"abc"]


@pytest.mark.slow
def test_a_chain_of_folders_as_deep_as_a_path_allows_is_kept(daemon):
    sandbox, deepest = daemon.create(), "/deep/" + "d/" * 1900
    sh(sandbox, f"mkdir -p {deepest} && touch {deepest}end")
    assert output(daemon, sandbox.snapshot_filesystem(), "find /deep | wc -l") == "1902\n"


def test_an_id_never_gets_other_contents(daemon):
    def build(**options):
        return base.run_commands(ROLL, **options).build(daemon.app())

    base = uncached()
    first = build()
    rolled = output(daemon, first, "cat /rolled")
    modal.Image.objects.delete(build(force_build=True).object_id)
    again = build()
    assert output(daemon, modal.Image.from_id(first.object_id), "cat /rolled") == rolled

    modal.Image.objects.delete(again.object_id)
    assert build().object_id not in (first.object_id, again.object_id)


def test_prune_spares_what_a_running_daemon_has_handed_out_for_a_day(host):
    daemon = host.serve()
    image = from_registry().run_commands("touch /held").build(daemon.app())
    assert "Kept 2 images" in host.cli("image", "prune", "--all").out
    assert output(daemon, image, "ls /held") == "/held\n"

    yesterday = time.time() - 24 * 3600
    for mark in host.home.glob("daemons/*/images/handed-out/*"):
        os.utime(mark, (yesterday, yesterday))
    assert "Removed 2 images" in host.cli("image", "prune", "--all").out
    with pytest.raises(NotFoundError):
        daemon.create(image=modal.Image.from_id(image.object_id))


def test_prune_drops_the_least_recently_used_cache_and_keeps_the_steps_before_a_used_one(host):
    def build(name: str, base=None):
        step = f"head -c {MIB} /dev/urandom > /{name}"
        return (base or from_registry()).run_commands(step).build(daemon.app())

    def cached_after(*options) -> set[str]:
        host.cli("image", "prune", *options)
        steps = (row["made_by"] or "" for row in listed(host, "--all"))
        return {step.rsplit("/", 1)[1] for step in steps if step.startswith("RUN")}

    daemon = host.serve()
    parent = build("parent")
    days = {build("old"): 9, parent: 9, build("child", parent): 1, build("middle"): 3}
    daemon.stop()
    for image, age in days.items():
        mark = host.home / "images/used" / image.object_id
        mark.touch()
        os.utime(mark, (0, time.time() - age * 86400))
    assert cached_after() == {"old", "parent", "child", "middle"}
    assert cached_after("--older-than", "7d") == {"parent", "child", "middle"}
    assert cached_after("--keep-size", "2.5MiB") == {"parent", "child"}
    assert cached_after("--keep-size", "1.5MiB") == {"parent"}
    assert cached_after("--keep-size", "0") == set()
    assert [row["tag"] for row in listed(host)] == [f"{BUSYBOX}:latest"]


def test_the_full_list_says_which_step_or_sandbox_made_each_image(host):
    daemon = host.serve()
    image = from_registry().run_commands("touch /made")
    sandbox = daemon.create(image=image)
    snapshot = sandbox.snapshot_filesystem()
    rows = {row.split()[1]: row for row in host.cli("image", "list", "--all").out.splitlines()}
    assert rows[image.object_id].endswith("  RUN touch /made")
    assert rows[snapshot.object_id].endswith(f"  {sandbox.object_id}")


def test_df_tells_what_prune_then_frees(host):
    def df() -> dict[str, dict]:
        return {row["kind"]: row for row in json.loads(host.cli("df", "--json").out)["kinds"]}

    daemon = host.serve()
    volume = modal.Volume.from_name("data", create_if_missing=True)
    from_registry().run_commands(f"head -c {2 * MIB} /dev/urandom > /cached").build(daemon.app())
    local = from_registry().add_local_file(host.write("local", os.urandom(MIB)), "/local")
    sandbox = daemon.create(image=local, volumes={"/v": volume})
    sh(sandbox, f"head -c {4 * MIB} /dev/urandom > /v/file")
    write_and_snapshot(sandbox, 1, 3 * MIB)
    sandbox.terminate(wait=True)
    daemon.stop()

    before = df()
    mebibytes = {
        kind: (row["bytes"] // MIB, row["freeable_bytes"] // MIB) for kind, row in before.items()
    }
    expected = {"snapshots": (4, 0), "build_cache": (2, 2), "uploads": (1, 1), "volumes": (4, 0)}
    assert mebibytes.items() >= expected.items()
    assert before["images"]["count"] == 1 and before["records"]["bytes"] > 0
    assert "Build cache" in host.cli("df").out
    host.cli("image", "prune", "--all")
    for kind in expected:
        assert df()[kind]["bytes"] == before[kind]["bytes"] - before[kind]["freeable_bytes"]


def test_listing_and_pruning_nothing_start_no_other_process(host):
    for command in (["image", "list"], ["image", "prune"], ["df"]):
        trace = host.folder / "trace"
        strace = ["strace", "--follow-forks", "--trace=execve,execveat", "--output", trace]
        subprocess.run([*strace, *host.command(*command)], env=host.env, check=True)
        assert trace.read_text().count("execve") == 1, command


def test_a_link_to_a_file_of_an_earlier_snapshot_stays_a_link(daemon, sb):
    sh(sb, "echo one > /first")
    sb.snapshot_filesystem()
    sh(sb, "ln /first /second")
    linked = sb.snapshot_filesystem()
    sh(sb, "rm /first")
    script = "stat -c '%i %h' /first /second | uniq | cut -d' ' -f2"
    assert output(daemon, linked, script) == "2\n"
    assert output(daemon, sb.snapshot_filesystem(), "stat -c %h /second; ! ls /first") == "1\n"

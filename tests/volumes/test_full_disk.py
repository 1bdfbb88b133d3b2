"""A commit that runs out of room changes nothing."""

import contextlib
import os
from pathlib import Path

import pytest
from grpclib import GRPCError

from support import sh, wait_until
from support.volumes import new_volume, texts, upload
from support.wire import control

COMMITTED = {"kept": "1", "changed": "old", "deleted": "1"}


def stray_layers(disk: Path) -> list[Path]:
    """Those that no generation lists."""
    listed = ""
    for generation in disk.glob("*/generations/*"):
        with contextlib.suppress(FileNotFoundError):
            listed += generation.read_text()
    return [layer for layer in disk.glob("*/layers/*") if f'"{layer.name}"' not in listed]


def test_a_full_disk_leaves_the_last_commit_whole(new_host):
    # In a mount namespace of the daemon's own, its volumes lie on a small tmpfs.
    prepare = """
        set -e; mkdir -p "$SANDLOT_HOME/volumes"
        mount -t tmpfs -o size=1m volumes "$SANDLOT_HOME/volumes"; exec "$@"
    """
    privilege = [] if os.geteuid() == 0 else ["--map-root-user"]
    daemon = new_host(wrap=["unshare", "--mount", *privilege, "sh", "-c", prepare, "sh"]).serve()
    disk = Path(f"/proc/{daemon.pid}/root{daemon.home}/volumes")
    volume = new_volume()
    upload(volume, COMMITTED)
    writer, loser = (daemon.create(volumes={"/v": volume}) for _ in range(2))
    task_id = control(daemon, "SandboxGetTaskId", sandbox_id=writer.object_id).task_id

    def assert_commit_fails():
        with pytest.raises(GRPCError, match="No space left"):
            control(daemon, "ContainerReloadVolumes", task_id=task_id)
        assert texts(volume) == COMMITTED

    with contextlib.suppress(OSError):
        (disk / "filler").write_bytes(bytes(2 << 20))
    # This layer takes no room, so the commit fails at its last step.
    sh(writer, "rm /v/deleted")
    assert_commit_fails()
    sh(writer, "echo -n new > /v/changed")
    assert_commit_fails()
    sh(loser, "echo -n lost > /v/kept")
    loser.terminate(wait=True)
    assert f"the last writes of {loser.object_id} to its volumes are lost" in daemon.log()
    explained = daemon.cli("explain", loser.object_id).out
    assert "its last writes to volumes are lost" in explained and "No space left" in explained
    assert texts(volume) == COMMITTED

    (disk / "filler").unlink()
    writer.terminate(wait=True)
    assert "lost" not in daemon.cli("explain", writer.object_id).out
    assert texts(volume) == {"kept": "1", "changed": "new"}
    wait_until(lambda: not stray_layers(disk), "the failed commits' layers to go")

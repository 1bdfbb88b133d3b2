"""A layer that a power cut has damaged is never served. tests/soak cuts the power of a disk."""

import os

import modal
import pytest
from modal.exception import NotFoundError

from support import sh
from support.images import from_registry, output

ROLL = "cat /proc/sys/kernel/random/uuid > /rolled"


def reboot(host) -> None:
    """Makes the store look as if an earlier boot had written all that was not synced."""
    for path in [*host.home.glob("images/trees/*/*"), *host.home.glob("images/*/" + "?" * 64)]:
        if os.getxattr(path, "user.sandlot.whole") != b"synced":
            os.setxattr(path, "user.sandlot.whole", b"another-boot 1")


def stored(host, name: str):
    [path] = host.home.glob(f"images/trees/*/*/fs/{name}")
    return path


def zero(path) -> None:
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize(
    "damage",
    [zero, os.unlink, lambda path: (path.parent.parent / "usage.json").write_text("")],
    ids=["zeros", "missing", "no summary"],
)
def test_a_damaged_step_is_built_again_and_a_whole_one_is_kept(host, damage):
    def rolled() -> str:
        daemon = host.serve()
        text = output(daemon, from_registry().run_commands(ROLL), "cat /rolled")
        daemon.stop()
        return text

    first = rolled()
    damage(stored(host, "rolled"))
    reboot(host)
    second = rolled()
    assert len(second) == len(first) and second != first and "\0" not in second
    reboot(host)
    assert rolled() == second


def test_damaged_unpacked_layers_and_uploads_are_made_again(host):
    def read() -> str:
        daemon = host.serve()
        text = output(daemon, from_registry().add_local_file(local, "/local"), "cat /local")
        daemon.stop()
        return text

    local = host.write("local", "local text")
    assert read() == "local text"
    for path in (
        stored(host, "bin/busybox"),
        stored(host, "local"),
        *host.home.glob("images/files/*"),
    ):
        zero(path)
    reboot(host)
    assert read() == "local text"


def test_a_damaged_snapshot_is_an_error_and_the_one_before_it_is_whole(host):
    daemon = host.serve()
    sandbox, snapshots = daemon.create(), []
    for name in ("early", "late"):
        sh(sandbox, f"echo {name} > /{name}")
        snapshots.append(sandbox.snapshot_filesystem().object_id)
    daemon.stop()
    zero(stored(host, "late"))
    reboot(host)
    daemon = host.serve()
    assert output(daemon, modal.Image.from_id(snapshots[0]), "cat /early") == "early\n"
    with pytest.raises(NotFoundError, match="damaged"):
        daemon.create(image=modal.Image.from_id(snapshots[1]))

"""What sandlot does with the folder that it is given, whatever is in it or around it."""

import os
import shutil
import stat
import struct
from pathlib import Path

import modal
import pytest

from support import BUSYBOX, Host, Identity, available_identities, busybox_tar, run, sh, wait_until
from support.disk import LoopDisk
from support.images import write_files
from support.volumes import new_volume, texts, upload

COMMANDS = [("run", "--", "true"), ("doctor",), ("image", "prune"), ("ps",)]


def contents(folder: Path) -> dict:
    return {
        path: (path.stat().st_mode, path.is_file() and path.read_text())
        for path in (folder, *folder.rglob("*"))
    }


@pytest.mark.parametrize(
    "files",
    [
        {"daemons/reporter/main.py": "code", "volumes/vo-mine/f": "data"},
        {"daemons/twelveletter/main.py": "code"},
        {"images/cat.png": "picture"},
        {"state.db": "another program's", "notes": ""},
    ],
    ids=lambda files: next(iter(files)),
)
def test_a_folder_that_is_neither_empty_nor_a_home_is_refused_and_untouched(new_host, files):
    host = new_host(busybox=False)
    write_files(host.home, files)
    host.home.chmod(0o1777)
    before = contents(host.home)
    for command in COMMANDS:
        result = host.cli(*command, check=False)
        assert result.code != 0
        assert "is not a sandlot home" in result.out + result.err
        assert contents(host.home) == before


def test_lost_and_found_and_dotfiles_count_as_empty_and_a_shared_folder_stays_shared(new_host):
    host = new_host(busybox=False)
    write_files(host.home, {"lost+found/#12": "", ".keep": ""})
    host.home.chmod(0o1777)
    host.cli("run", "--", "true")
    assert stat.S_IMODE(host.home.stat().st_mode) == 0o1777
    assert (host.home / "lost+found/#12").exists() and (host.home / ".keep").exists()
    assert (host.home / "state.db").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("mode", [0o755, 0o1777], ids=oct)
def test_other_users_can_read_nothing_in_a_home_but_its_marker(new_host, mode):
    host = new_host(busybox=False)
    host.home.mkdir()
    host.home.chmod(mode)
    host.cli("image", "import", BUSYBOX, host.write("busybox.tar", busybox_tar()))
    daemon = host.serve()
    modal.Dict.from_name("notes", create_if_missing=True)["key"] = "value"
    sb = daemon.create(volumes={"/data": modal.Volume.from_name("data", create_if_missing=True)})
    sh(sb, "echo text | tee /file /data/file; exit 1", check=False)
    sb.terminate(wait=True)
    daemon.cli("diff", sb.object_id)

    def is_open(path):
        return path.stat().st_mode & 0o077 != 0

    reachable = list(host.home.iterdir()) if is_open(host.home) else []
    assert {path.name for path in reachable if is_open(path)} <= {"sandlot-home"}


def test_what_a_user_put_in_a_real_home_stays(host):
    files = {"daemons/reporter/main.py": "code", "volumes/vo-mine/f": "data", "serve/notes": ""}
    write_files(host.home, files)
    daemon = host.serve()
    with modal.Volume.ephemeral() as volume:
        upload(volume, {"file": ""})
    daemon.kill()
    host.serve()
    wait_until(lambda: not (host.home / "volumes" / volume.object_id).exists(), "the tidying")
    assert {name: (host.home / name).read_text() for name in files} == files
    assert os.listdir(host.home / "volumes/vo-mine") == ["f"]


def move_database(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for path in target.glob("state.db*"):
        path.unlink()
    for path in source.glob("state.db*"):
        shutil.move(path, target)


def test_a_volume_survives_a_start_without_state_db_and_a_deleted_one_stays_gone(host):
    daemon = host.serve()
    volume = new_volume(2, "data")
    upload(volume, {"file": "kept"})
    upload(new_volume(name="deleted"), {"file": ""})
    modal.Volume.objects.delete("deleted")
    daemon.stop()
    move_database(host.home, host.folder / "aside")

    daemon = host.serve()
    wait_until(lambda: f"does not know the volume {volume.object_id}" in daemon.log(), timeout=20)
    assert [found.name for found in modal.Volume.objects.list()] == ["data"]
    assert texts(modal.Volume.from_name("data", version=2)) == {"file": "kept"}
    daemon.stop()

    move_database(host.folder / "aside", host.home)
    host.serve()
    assert texts(modal.Volume.from_name("data")) == {"file": "kept"}


def test_a_volume_that_an_older_state_db_lacks_gets_a_name_that_is_free(host):
    daemon = host.serve()
    new_volume(name="data")
    daemon.stop()
    older = (host.home / "state.db").read_bytes()
    daemon = host.serve()
    modal.Volume.objects.delete("data")
    upload(newer := new_volume(name="data"), {"file": "newer"})
    daemon.stop()
    (host.home / "state.db").write_bytes(older)

    daemon, name = host.serve(), f"recovered-{newer.object_id}"
    wait_until(lambda: name in daemon.log(), timeout=20)
    assert texts(modal.Volume.from_name(name)) == {"file": "newer"}


def default_acl(owner: int, group: int, others: int) -> bytes:
    entries = [(0x01, owner), (0x04, group), (0x20, others)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry, -1) for entry in entries)


def test_a_setgid_folder_and_a_default_acl_above_the_home_have_no_effect_inside(new_host):
    script = """
        mkdir -p /d/e /v/d/e; touch /d/f /v/d/f
        stat -c '%n %a %u:%g' / /bin /bin/busybox /d /d/e /d/f /v /v/* /v/*/*
        ls -ld / /bin /d/f /v/up /v/up/file | cut -c1-11
    """

    def seen(host: Host) -> list[str]:
        host.cli("image", "import", BUSYBOX, host.write("busybox.tar", busybox_tar()))
        daemon, volume = host.serve(), new_volume()
        upload(volume, {"up/file": ""})
        sb = daemon.create(volumes={"/v": volume})
        before = sh(sb, script).out
        sb.reload_volumes()
        return [before, sh(sb, script).out]

    plain, inheriting = new_host(busybox=False), new_host(busybox=False)
    if inheriting.identity == Identity.ROOT:
        os.chown(inheriting.folder, -1, 4321)
    inheriting.folder.chmod(0o2755)
    os.setxattr(inheriting.folder, "system.posix_acl_default", default_acl(7, 7, 0))
    assert seen(inheriting) == seen(plain)


# Only root can mount a loop device.
if available_identities() == list(Identity):

    @pytest.mark.slow
    def test_the_next_command_recovers_a_disk_that_a_killed_daemons_sandbox_filled(new_host):
        with LoopDisk(new_host(busybox=False).folder, "96M") as disk:
            host = new_host(home=disk.path / "home")
            fill = "cat /dev/zero > /filler; for n in $(seq 9999); do echo > /$n || break; done"
            for command in COMMANDS[:3]:
                daemon = host.serve()
                assert "No space left" in sh(daemon.create(), fill).err
                # What the filesystem keeps back from a sandbox's user.
                run(["sh", "-c", f"cat /dev/zero > {disk.path}/rest"], env={}, check=False)
                daemon.kill()
                host.cli(*command)
                assert shutil.disk_usage(disk.path).free > 16 << 20
                (disk.path / "rest").unlink()

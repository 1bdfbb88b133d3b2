"""Renaming folders that come from an image, a snapshot, a mounted image or a volume."""

import io
import random
import tarfile

import modal
import pytest

from support import Identity, busybox_tar, sh, unique
from support.calls import CALLS, call, calls_program, with_calls
from support.images import from_registry, member, output

IMAGE = "test-folders"
NOREPLACE, EXCHANGE = 1, 2
# All that a rename must keep, of the files beneath the working directory.
DESCRIBE = """
    find . -type d | sort | xargs stat -c '%n %a %u:%g %Y'
    find . ! -type d | sort | xargs stat -c '%N %F %a %u:%g %Y %s %h'
    find . -type f | sort | xargs md5sum
"""


def folder(name, mode=0o755, **attributes):
    return member(name, type=tarfile.DIRTYPE, mode=mode, mtime=1000, **attributes)


def folders_tar() -> bytes:
    members = [
        member(CALLS[1:], calls_program(), mode=0o755),
        *map(folder, ("src", "src/pkg", "src/pkg/empty", "src/other", "many")),
        folder("src/pkg/private", 0o2750, uid=1000, gid=1000),
        folder("src/pkg/sealed", 0o555),
        member("src/pkg/sealed/file", b"sealed", mode=0o444, mtime=2000),
        member("src/pkg/private/tool", b"tool", mode=0o4711, uid=1000, gid=1000, mtime=3000),
        member("src/pkg/one", b"linked", mtime=4000),
        member("src/pkg/private/two", type=tarfile.LNKTYPE, linkname="src/pkg/one"),
        member("src/pkg/link", type=tarfile.SYMTYPE, linkname="../other", mtime=5000),
        member("src/pkg/pipe", type=tarfile.FIFOTYPE, mtime=6000),
        member("src/other/file", b"other"),
        member("shortcut", type=tarfile.SYMTYPE, linkname="/src"),
        folder("home/user/project", uid=1000, gid=1000),
        folder("home/user/project/roots", 0o700),
        member("home/user/project/roots/file", b"root's"),
        folder("tmp/roots"),
    ]
    for number in range(40):
        members.append(folder(f"many/{number}"))
        members += [member(f"many/{number}/{name}", b"x" * 100) for name in range(10)]
    archive = io.BytesIO(busybox_tar())
    with tarfile.open(fileobj=archive, mode="a") as tar:
        for entry, data in members:
            tar.addfile(entry, io.BytesIO(data))
    return archive.getvalue()


def image_on(daemon):
    archive = daemon.host.folder / "folders.tar"
    if not archive.exists():
        daemon.cli("image", "import", IMAGE, daemon.host.write(archive.name, folders_tar()))
    return from_registry(IMAGE)


@pytest.fixture
def box(daemon):
    return daemon.create(image=image_on(daemon))


def describe(sandbox, path):
    return sh(sandbox, f"cd {path}; {DESCRIBE}").out


def test_a_folder_of_the_image_moves_whole_and_a_snapshot_keeps_it(identity_daemon):
    box = identity_daemon.create(image=image_on(identity_daemon))
    sh(box, "cd /src/pkg; echo new >added; rm sealed/file; mkdir fresh; touch -d @7000 . sealed")
    before = describe(box, "/src/pkg")

    assert call(box, "rename /src/pkg /lib") == "ok"

    for sandbox in (box, identity_daemon.create(image=box.snapshot_filesystem())):
        assert describe(sandbox, "/lib") == before
        assert sh(sandbox, "ls -A /src").out == "other\n"
        assert call(sandbox, "rename /lib /src/pkg") == "ok"
        script = "cd /src/pkg; echo more >>one; cat private/two"
        assert sh(sandbox, script).out == "linkedmore\n"


def test_a_build_step_renames_a_folder(identity_daemon):
    step = f"calls rename /src/pkg /lib # {unique()}"
    image = image_on(identity_daemon).run_commands(step, "calls rename /lib/sealed /lib/open")
    assert output(identity_daemon, image, "cat /lib/open/file; ls /src") == "sealedother\n"


def test_a_folder_of_a_volume_is_renamed_and_committed(identity_daemon):
    volume = modal.Volume.from_name(unique(), create_if_missing=True)
    with volume.batch_upload() as upload:
        upload.put_file(io.BytesIO(b"kept"), "/old/deep/file")
    box = with_calls(identity_daemon.create(volumes={"/data": volume}))

    assert call(box, "rename /data/old /data/new") == "ok"
    assert call(box, "rename /data/new /elsewhere") == "EXDEV"
    box.terminate(wait=True)

    paths = sorted(entry.path for entry in volume.listdir("/", recursive=True))
    assert paths == ["new", "new/deep", "new/deep/file"]
    assert b"".join(volume.read_file("new/deep/file")) == b"kept"


def test_a_folder_of_a_mounted_image_is_renamed(identity_daemon):
    box = identity_daemon.create(image=image_on(identity_daemon))
    box.mount_image("/mnt", box.snapshot_directory("/src"))
    assert call(box, "rename /mnt/other /mnt/moved") == "ok"
    box.mount_image("/again", box.snapshot_directory("/mnt"))
    assert sh(box, "ls /again; cat /again/moved/file").out == "moved\npkg\nother"


@pytest.mark.parametrize(
    "script",
    [
        "cd /src; calls rename pkg/ ./moved//",
        "cd /src/pkg/sealed; calls rename ../../pkg ../../moved",
        "calls rename /shortcut/pkg /shortcut/other/../moved",
        "cd /src; calls rename /proc/self/cwd/pkg moved",
        f"calls renameat2 /src pkg moved {NOREPLACE}",
        "mkdir /src/moved; calls rename /src/pkg /src/moved",
        f"touch /src/moved; calls renameat2 /src moved pkg {EXCHANGE}",
        f"cp {CALLS} /src; ln -s / /src/top; chroot /src /calls rename /top/pkg /../moved",
    ],
)
def test_every_way_to_name_the_folder(box, script):
    before = describe(box, "/src/pkg")
    sh(box, script)
    assert describe(box, "/src/moved") == before


def test_two_folders_of_the_image_are_exchanged(box):
    before = describe(box, "/src/pkg"), describe(box, "/src/other")
    assert call(box, f"renameat2 /src pkg other {EXCHANGE}") == "ok"
    assert (describe(box, "/src/other"), describe(box, "/src/pkg")) == before


def test_a_rename_that_must_fail_has_the_usual_error_and_touches_nothing(box):
    identity = "stat -c '%i %Z' /src/pkg /src/pkg/one /tmp/roots"
    before = sh(box, identity).out
    for arguments, user, error in [
        ("rename /src/pkg /src/other", None, "ENOTEMPTY"),
        ("rename /src/pkg /src/other/file", None, "ENOTDIR"),
        ("rename /src/pkg /src/pkg/empty/below", None, "EINVAL"),
        ("rename /src/pkg /missing/lib", None, "ENOENT"),
        ("rename /src/pkg /dev/shm/lib", None, "EXDEV"),
        ("rename /src/pkg/. /lib", None, "EBUSY"),
        ("rename /src/pkg /shortcut/pkg", None, "ok"),
        (f"renameat2 /src pkg other {NOREPLACE}", None, "EEXIST"),
        (f"renameat2 /src pkg missing {EXCHANGE}", None, "ENOENT"),
        ("rename /src/pkg /tmp/lib", "user", "EACCES"),
        ("rename /tmp/roots /tmp/mine", "user", "EPERM"),
    ]:
        assert call(box, arguments, user) == error, arguments
    assert sh(box, identity).out == before


@pytest.mark.parametrize("identity", [Identity.ROOT, Identity.SUBORDINATE], ids=str)
def test_a_user_renames_its_folder_with_files_that_it_cannot_read(identity_daemon):
    box = identity_daemon.create(image=image_on(identity_daemon))
    before = describe(box, "/home/user/project")
    assert call(box, "rename /home/user/project /home/user/moved", "user") == "ok"
    assert describe(box, "/home/user/moved") == before


def test_a_file_that_is_open_moves_along(box):
    script = "exec 3>>/src/other/file; calls rename /src /lib; echo ' more' >&3; cat /lib/other/*"
    assert sh(box, script).out == "ok\nother more\n"


def test_renames_under_a_stream_of_signals(identity_daemon):
    box = identity_daemon.create(image=image_on(identity_daemon))
    signals, interrupted = call(box, "storm restart /many/?/* /many/? /src").split()
    assert int(signals) > 0 and interrupted == "0"
    # Without SA_RESTART a call may fail before it has begun, and is then made again.
    assert int(call(box, "storm plain /many/??/* /many/?? /many").split()[0]) > 0

    found = sh(box, "cd /many.new; find . -type f -size 100c").out.split()
    assert set(found) == {f"./{a}.new/{b}.new" for a in range(40) for b in range(10)}
    assert sh(box, "find / -xdev -name '.sandlot*'").out == ""


def test_many_renames_at_once(box):
    sh(box, "cd /many; for n in *; do calls rename $n moved-$n & done; wait")
    assert sh(box, "cat /many/moved-*/* | wc -c; ls -A /many | wc -l").out.split() == [
        "40000",
        "40",
    ]


def test_on_a_full_disk_the_rename_fails_and_the_folder_stays_whole(host):
    daemon = host.serve("--disk-limit", "4MiB")
    box = daemon.create(image=image_on(daemon))
    before = describe(box, "/many")
    sh(box, "head -c 512k /dev/zero >/spare; cat /dev/zero >/filler; rm /spare")
    assert call(box, "rename /many /moved") == "ENOSPC"
    assert describe(box, "/many") == before
    assert sh(box, "find / -xdev -name '.sandlot*'").out == ""


def test_commands_and_other_renames_go_on_while_a_folder_is_rebuilt(daemon):
    # With so little CPU, the helper is at work long enough to be caught and stopped.
    box = daemon.create(image=image_on(daemon), cpu=(0.125, 0.125))
    helper = "-P 1 -x sandlot-agent"
    catch = f"until [ -e /moved ] || pkill -STOP {helper}; do :; done; echo caught"
    renamer = box.exec("sh", "-c", f"calls rename /many /moved & {catch}; wait")
    lines = iter(renamer.stdout)
    said = next(lines)
    assert sh(box, "touch /a; calls rename /a /b").out == "ok\n"
    sh(box, f"pkill -CONT {helper}", check=False)
    assert sorted((said + "".join(lines)).split()) == ["caught", "ok"]


@pytest.mark.slow
def test_random_renames_end_as_they_do_on_a_plain_filesystem(box):
    sh(box, "mkdir /dev/shm/root; cp -a /src /many /dev/shm/root")
    chance = random.Random(1)
    names = ["src", "pkg", "other", "sealed", "empty", "many", "1", "2", "3", "file", "new"]
    start = ["src", "src", "many", "many", "src/pkg"]

    def path():
        return "/".join([chance.choice(start), *chance.choices(names, k=chance.randint(1, 2))])

    script = "".join(
        f"calls renameat2 . {path()} {path()} {chance.choice([0, 0, NOREPLACE, EXCHANGE])}\n"
        for _ in range(1500)
    )
    box.filesystem.write_text(script, "/script")
    listing = "find src many | sort | xargs stat -c '%n %a %u %F'"
    overlay, plain = (
        sh(box, f"cd {root}; sh /script; {listing}").out for root in ("/", "/dev/shm/root")
    )
    assert overlay == plain
    assert overlay.split().count("ok") > 30

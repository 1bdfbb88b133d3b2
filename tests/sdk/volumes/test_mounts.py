"""What a sandbox sees of a volume, and when others see its writes."""

import modal
import pytest
from modal.exception import ConflictError, InvalidError

from support import BUSYBOX, covers, sdk, sh, unique, wait_until
from support.volumes import new_volume, paths, texts, upload


@covers("Sandbox.create(volumes=)", evidence="tested docs")
def test_writes_are_there_for_all_once_wait_has_returned(daemon, any_volume):
    volumes = {"/mnt/data": any_volume}
    daemon.create("sh", "-c", "echo -n 1 > /mnt/data/file; exit 3", volumes=volumes).wait()
    assert texts(any_volume) == {"file": "1"}
    assert sh(daemon.create(volumes=volumes), "cat /mnt/data/file").out == "1"


def test_a_terminated_sandbox_commits_too(daemon, volume):
    sb = daemon.create(volumes={"/v": volume})
    sh(sb, "echo -n 1 > /v/file")
    sb.terminate()
    sb.wait(raise_on_termination=False)
    assert texts(volume) == {"file": "1"}


@covers("Sandbox.reload_volumes", evidence="tested")
def test_a_running_sandbox_sees_the_writes_of_others_only_once_it_reloads(daemon, volume):
    upload(volume, {"before": ""})
    writer, reader = (daemon.create(volumes={"/v": volume}) for _ in range(2))
    sh(writer, "touch /v/written; rm /v/before")
    sh(reader, "touch /v/own")
    writer.reload_volumes()
    upload(volume, {"uploaded": ""})
    assert sh(reader, "ls /v").out.split() == ["before", "own"]
    reader.reload_volumes()
    assert sh(reader, "ls /v").out.split() == ["own", "uploaded", "written"]


def test_writes_are_committed_in_the_background(daemon, volume):
    sh(daemon.create(volumes={"/v": volume}), "echo -n 1 > /v/file; sync /v")
    wait_until(lambda: texts(volume) == {"file": "1"})


def test_the_later_commit_of_a_file_wins_and_an_old_write_is_not_repeated(daemon, volume):
    first, second = (daemon.create(volumes={"/v": volume}) for _ in range(2))
    sh(first, "echo -n first > /v/file")
    wait_until(lambda: texts(volume) == {"file": "first"})
    sh(second, "echo -n second > /v/file")
    second.reload_volumes()
    sh(first, "echo -n more > /v/other")
    first.reload_volumes()
    assert texts(volume) == {"file": "second", "other": "more"}


@pytest.mark.parametrize("use", ["exec 3< /v/file", "cd /v"])
def test_a_reload_fails_while_the_volume_is_in_use(daemon, volume, use):
    upload(volume, {"file": ""})
    sb = daemon.create(volumes={"/v": volume})
    user = sb.exec("sh", "-c", f"{use}; echo ready; read line")
    assert next(iter(user.stdout)) == "ready\n"
    upload(volume, {"new": ""})
    with pytest.raises(ConflictError, match="there are open files"):
        sb.reload_volumes()
    assert sh(sb, "ls /v").out == "file\n"
    user.stdin.write_eof()
    user.stdin.drain()
    user.wait()
    sb.reload_volumes()
    assert sh(sb, "ls /v").out == "file\nnew\n"


@covers("Volume.read_only", evidence="tested")
def test_a_read_only_mount_refuses_writes_and_still_reloads(daemon, volume):
    sb = daemon.create(volumes={"/v": volume.read_only()})
    upload(volume, {"file": "1"})
    assert "Read-only file system" in sh(sb, "touch /v/new", check=False).err
    sb.reload_volumes()
    assert "Read-only file system" in sh(sb, "rm /v/file", check=False).err
    assert sh(sb, "cat /v/file").out == "1"


@sdk(since="1.4")
@covers("Volume.with_mount_options", evidence="tested")
def test_a_sub_path_shows_one_folder_which_need_not_exist(daemon, volume):
    upload(volume, {"a/old": "1", "a/gone": "", "secret": "2"})

    def mount(path, **options):
        return daemon.create(volumes={"/v": volume.with_mount_options(sub_path=path, **options)})

    existing, new = mount("/a"), mount("b/c")
    assert sh(existing, "ls /v; rm /v/gone").out == "gone\nold\n"
    assert sh(new, "ls /v; echo -n 3 > /v/new").out == ""
    existing.reload_volumes()
    new.reload_volumes()
    assert texts(volume) == {"a/old": "1", "b/c/new": "3", "secret": "2"}
    assert sh(mount("a", read_only=True), "touch /v/x || ls /v").out == "old\n"
    for path, problem in {"secret": "not a directory", "../a": "leads out"}.items():
        with pytest.raises(InvalidError, match=problem):
            mount(path)


def test_a_volume_may_be_mounted_inside_another(daemon, volume):
    inner = new_volume()
    sb = daemon.create(volumes={"/v/inner": inner, "/v": volume})
    sh(sb, "touch /v/a /v/inner/b")
    sb.reload_volumes()
    assert sh(sb, "ls /v/a /v/inner/b").code == 0
    assert (texts(volume), paths(inner)) == ({"a": ""}, ["b"])
    with pytest.raises(InvalidError, match="lies in a read-only volume"):
        daemon.create(volumes={"/v/inner": inner, "/v": volume.read_only()})


def test_one_volume_at_two_paths_is_refused(daemon, volume):
    with pytest.raises(InvalidError, match="same Volume"):
        daemon.create(volumes={"/a": volume, "/b": volume})


@covers("Image.run_commands(volumes=)", evidence="sdk docs")
def test_a_build_step_reads_and_writes_a_volume_which_stays_out_of_the_image(daemon, volume):
    upload(volume, {"input": (text := unique())})
    steps = ["cp /cache/input /file && cp /file /cache/first", "cp /cache/first /cache/second"]
    image = modal.Image.from_registry(BUSYBOX).run_commands(*steps, volumes={"/cache": volume})
    assert sh(daemon.create(image=image), "cat /file /cache/*", check=False).out == text
    assert texts(volume) == {"first": text, "input": text, "second": text}

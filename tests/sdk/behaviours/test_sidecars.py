"""Further containers in a sandbox."""

import modal
import pytest
from modal.exception import AlreadyExistsError, NotFoundError, SandboxTerminatedError

from support import BUSYBOX, SDK_VERSION, covers, processes_with, sdk, sh, unique, wait_until

pytestmark = sdk(since="1.4")


@pytest.fixture
def sidecars(sb):
    return sb._experimental_sidecars if SDK_VERSION >= (1, 6) else sb._experimental_containers


@pytest.fixture
def add(daemon, sidecars):
    image = modal.Image.from_registry(BUSYBOX).build(daemon.app())
    return lambda *command, name="side", **options: sidecars.create(
        *command, name=name, image=image, **options
    )


@covers("Sandbox._experimental_sidecars.create", "SidecarContainer.exec", evidence="sdk tested")
def test_a_sidecar_is_reached_by_name_and_has_its_own_files_and_processes(sb, add):
    side = add("sh", "-c", "echo $WORD > word; exec httpd -f", env={"WORD": "hi"}, workdir="/www")
    fetch = "wget -qO- http://side/word"
    assert wait_until(lambda: sh(sb, fetch, check=False).out) == "hi\n"

    probe = "test -e /www/word && echo file; pidof httpd > /dev/null && echo process; echo $WORD"
    assert sh(side, probe).out == "file\nprocess\nhi\n"
    assert sh(sb, probe).out == "\n"


@covers("SidecarContainer.wait", "SidecarContainer.poll", evidence="sdk tested")
def test_a_sidecar_ends_without_ending_the_sandbox(sb, add):
    side = add("sh", "-c", "exit 7")
    side.wait()
    assert (side.poll(), sb.poll()) == (7, None)


@covers("Sandbox._experimental_sidecars.get", "Sandbox._experimental_sidecars.list", evidence="sdk")
@covers("SidecarContainer.terminate", evidence="sdk tested")
@covers("SidecarContainer.name", "SidecarContainer.object_id", evidence="sdk")
def test_a_name_belongs_to_one_running_sidecar(sidecars, add):
    side = add("sleep", "600")
    assert side.poll() is None
    assert sidecars.get(name="side").object_id == side.object_id
    with pytest.raises(AlreadyExistsError):
        add("true")

    assert side.terminate(wait=True) == 137
    with pytest.raises(SandboxTerminatedError):
        side.wait()
    with pytest.raises(NotFoundError):
        sidecars.get(name="side")
    assert sidecars.get(name="side", include_terminated=True).poll() == 137
    assert sidecars.list() == []
    assert [each.name for each in sidecars.list(include_terminated=True)] == ["side"]
    assert add("sleep", "600").object_id != side.object_id


def test_sidecars_end_with_their_sandbox(sb, add):
    word = unique()
    add("sh", "-c", "sleep 600; true", word)
    assert wait_until(lambda: processes_with(word))
    sb.terminate(wait=True)
    assert processes_with(word) == []


@sdk(since="1.6")
@covers("SidecarContainer.filesystem", "SidecarContainer.snapshot_filesystem", evidence="sdk")
def test_a_sidecars_files_can_be_written_and_snapshotted(create, sb, add):
    side = add("sleep", "600")
    side.filesystem.write_text("of the sidecar", "/note")
    assert sh(sb, "test -e /note", check=False).code == 1
    assert (
        create("cat", "/note", image=side.snapshot_filesystem()).stdout.read() == "of the sidecar"
    )


@sdk(since="1.6")
@covers("SidecarContainer.snapshot_directory", "SidecarContainer.mount_image", evidence="sdk")
@covers("SidecarContainer.unmount_image", evidence="sdk")
def test_a_sidecar_has_mounts_of_its_own(sb, add):
    side = add("sleep", "600")
    sh(side, "mkdir /data; touch /data/file")
    side.mount_image("/copy", side.snapshot_directory("/data"))
    assert sh(side, "ls /copy").out == "file\n"
    assert sh(sb, "test -e /copy", check=False).code == 1
    side.unmount_image("/copy")
    assert sh(side, "test -e /copy/file", check=False).code == 1


@sdk(since="1.6")
@covers("SidecarContainer.reload_volumes", evidence="sdk")
def test_a_sidecar_commits_its_volumes_on_reload(add):
    volume = modal.Volume.from_name(unique(), create_if_missing=True)
    side = add("sleep", "600", volumes={"/data": volume})
    sh(side, "echo kept > /data/file")
    side.reload_volumes()
    assert b"".join(volume.read_file("file")) == b"kept\n"

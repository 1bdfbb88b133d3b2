"""Snapshots, as each SDK asks for them. tests/images has what they keep."""

import modal
import pytest

from support import covers, hog, sdk, sh, unique, wait_until


@covers("Sandbox.snapshot_filesystem", evidence="tested unknown")
def test_a_snapshot_leaves_the_sandbox_running_and_its_volumes_out(create):
    sb = create(volumes={"/volume": modal.Volume.from_name(unique(), create_if_missing=True)})
    sh(sb, "echo own > /file; echo shared > /volume/file")
    image = sb.snapshot_filesystem()
    assert sh(sb, "cat /file /volume/file").out == "own\nshared\n"
    sb.terminate()
    assert sh(create(image=image), "cat /file /volume/file", check=False).out == "own\n"


@sdk(since="1.4")
@covers("Sandbox.snapshot_directory", "Sandbox.mount_image", evidence="tested")
@covers("Sandbox.unmount_image", evidence="tested")
def test_a_folder_is_snapshotted_mounted_and_unmounted(sb):
    sh(sb, "mkdir /data; touch /data/saved /tmp/hidden")
    sb.mount_image("/tmp", sb.snapshot_directory("/data"))
    assert sh(sb, "ls /tmp").out == "saved\n"
    sb.unmount_image("/tmp")
    assert sh(sb, "ls /tmp").out == "hidden\n"


@sdk(since="1.6")
@covers("Sandbox._experimental_get_exit_snapshot", evidence="docs")
@pytest.mark.parametrize(("ending", "code"), [("exit 3", 3), (hog(200), 137), ("sleep 600", 124)])
def test_an_exit_snapshot_is_taken_however_the_sandbox_ends(daemon, create, ending, code):
    script = f"echo last > /file; echo written; {ending}"
    options = {"enable_exit_snapshot": True}
    sb = create("sh", "-c", script, memory=(128, 128), experimental_options=options)
    assert next(iter(sb.stdout)) == "written\n"
    if code == 124:
        daemon.advance("5m")
    assert wait_until(sb.poll) == code
    assert sh(create(image=sb._experimental_get_exit_snapshot()), "cat /file").out == "last\n"

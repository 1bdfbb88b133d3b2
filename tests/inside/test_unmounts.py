"""An unmount takes away the mount that was made, wherever its path leads by then."""

import pytest

from support import sh
from support.volumes import new_volume, texts, upload

MOUNT_POINTS = "cut -d' ' -f5 /proc/self/mountinfo | sort"


@pytest.fixture
def image(sb):
    sh(sb, "mkdir /source; echo mounted >/source/file")
    return sb.snapshot_directory("/source")


@pytest.mark.parametrize("victim", ["/data", "/dev/shm", "/proc/sys", "/missing"])
def test_unmount_image_follows_no_repointed_link(daemon, image, victim):
    box = daemon.create(volumes={"/data": new_volume()})
    before = sh(box, f"mkdir '/real place'; ln -s '/real place' /spot; {MOUNT_POINTS}").out
    box.mount_image("/spot", image)
    assert sh(box, f"cat /spot/file; ln -sfn {victim} /spot").out == "mounted\n"

    box.unmount_image("/spot")

    assert sh(box, MOUNT_POINTS).out == before


def test_a_mount_is_found_after_a_folder_above_it_has_moved(sb, image):
    before = sh(sb, MOUNT_POINTS).out
    sb.mount_image("/outer/shm", image)
    sh(sb, "mv /outer /moved; ln -s /dev /outer")
    sb.unmount_image("/outer/shm")
    assert sh(sb, MOUNT_POINTS).out == before


def test_a_second_mount_image_replaces_only_the_first(sb, image):
    sh(sb, "mkdir /first; ln -s /first /spot; touch /dev/shm/mine; mkdir /second")
    sb.mount_image("/spot", image)
    sh(sb, "ln -sfn /second /spot")
    sb.mount_image("/spot", image)
    assert sh(sb, "ls /first /second/file /dev/shm/mine").out.split()[-1] == "/first:"


def test_a_reload_replaces_the_volume_where_it_is(daemon):
    linked = daemon.create()
    sh(linked, "mkdir /real; ln -s /real /spot")
    volume = new_volume()
    box = daemon.create(image=linked.snapshot_filesystem(), volumes={"/spot": volume})
    sh(box, "touch /dev/shm/mine; ln -sfn /dev/shm /spot")
    upload(volume, {"new": "uploaded"})

    box.reload_volumes()

    assert sh(box, "ls /dev/shm; cat /real/new; echo written >/real/mine").out == "mine\nuploaded"
    box.terminate(wait=True)
    assert texts(volume) == {"new": "uploaded", "mine": "written\n"}

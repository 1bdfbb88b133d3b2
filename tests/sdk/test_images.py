"""Builds, uploads and snapshots, whose RPCs differ between SDKs. tests/images has the depth."""

import hashlib
import os

import modal
import pytest

from support import SDK_VERSION, sh, unique
from support.images import from_registry, output, uncached, write_files


def test_a_build_takes_secrets_and_a_failed_one_raises(daemon):
    secret = modal.Secret.from_dict({"WORD": "hello"})
    image = uncached().run_commands("echo $WORD > /word", secrets=[secret]).workdir("/work")
    assert output(daemon, image, "cat /word; pwd") == "hello\n/work\n"
    with pytest.raises(modal.exception.RemoteError, match="exit code 3"):
        daemon.create(image=image.run_commands("exit 3"))


def test_local_files_of_every_size_arrive(daemon, tmp_path):
    # From 4 MiB up, a file travels as a blob.
    files = {"empty": b"", "large": os.urandom(4 << 20), "small": unique().encode()}
    write_files(tmp_path, files)
    image = from_registry().add_local_dir(tmp_path, "/a", copy=True).add_local_dir(tmp_path, "/b")
    sums = [hashlib.md5(data).hexdigest() for data in files.values()]
    assert output(daemon, image, "md5sum /a/* /b/*").split()[::2] == sums * 2


def test_a_snapshot_boots_new_sandboxes(daemon, sb):
    sh(sb, "echo saved > /f; rm /etc/group")
    image = modal.Image.from_id(sb.snapshot_filesystem().object_id)
    assert output(daemon, image, "cat /f; ! ls /etc/group") == "saved\n"


def test_a_directory_snapshot_mounts_in_another_sandbox(daemon, sb):
    prefix = "" if SDK_VERSION >= (1, 4) else "_experimental_"
    sh(sb, "mkdir /work; echo saved > /work/f")
    image, other = getattr(sb, f"{prefix}snapshot_directory")("/work"), daemon.create()
    getattr(other, f"{prefix}mount_image")("/mnt", image)
    assert sh(other, "cat /mnt/f").out == "saved\n"

"""Image stores and saved files that earlier binaries wrote open whole, build cache included.

Each sample is what `fill` left. If a test fails, change the code, and never the samples.
"""

import os
import tarfile
from pathlib import Path

import modal
import pytest

from formats.test_version_1 import LOWER, LOWER_TAR, files_of, id_map
from support.images import from_registry, listed

SAMPLES = Path(__file__).parent
BUILT = LOWER | {"d/built": "built\n"}
SNAPSHOT = {path: text for path, text in BUILT.items() if path != "d/deleted"} | {"d/new": "second"}


def built_image():
    commands = ["COPY <<END /d/built", "built", "END"]
    # The SDK walks the whole context for any COPY, and by default that is the checkout.
    return from_registry("tiny:1").dockerfile_commands(commands, context_dir=SAMPLES)


def fill(host) -> None:
    """Makes the contents of a sample, in an empty home."""
    host.cli("image", "import", "tiny:1", host.write("tiny.tar", LOWER_TAR))
    daemon = host.serve()
    sandbox = daemon.create(image=built_image())
    sandbox.filesystem.write_text("first", "/d/new")
    sandbox.snapshot_filesystem(ttl=None)
    sandbox.filesystem.write_text("second", "/d/new")
    sandbox.filesystem.remove("/d/deleted")
    sandbox.snapshot_filesystem(ttl=None).publish("sample")
    daemon.stop()


def check(host) -> None:
    before = {image["id"] for image in listed(host, "--all")}
    daemon = host.serve()
    assert files_of(daemon, modal.Image.from_name("sample")) == SNAPSHOT
    image = built_image()
    assert files_of(daemon, image) == BUILT
    assert image.object_id in before and "damaged" not in daemon.log()


@pytest.mark.parametrize("version", [1, 2])
def test_a_store_opens(host, new_host, version):
    owners, old = id_map(host), new_host(busybox=False)
    with tarfile.open(SAMPLES / f"version_{version}/store.tar.gz") as sample:
        sample.extractall(old.home, filter="fully_trusted")
    [trees] = old.home.glob("images/trees/*")
    for path in trees.rename(trees.with_name(owners)).glob("*/fs/**"):
        for entry in (path, *path.iterdir()):
            os.chown(entry, *map(int, owners.split("-")[1:]), follow_symlinks=False)
    check(old)


def test_a_file_that_the_first_release_saved_loads(new_host):
    host = new_host(busybox=False)
    host.cli("image", "load", SAMPLES / "version_1/saved.tar.gz")
    check(host)

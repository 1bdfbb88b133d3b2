"""`sandlot image prune` spares deployed apps. A shell script stands in for Python."""

import io
import re
import tarfile

import modal
import pytest
from modal.exception import RemoteError

from support import busybox_tar, unique
from support.images import listed, member

BASE = "python:3.11.12-slim-bookworm"
# As pip it leaves a mark of that one run. As the entrypoint it tells what its container has.
PYTHON = b"""#!/bin/busybox ash
case "$*" in
*"pip install"*) mkdir -p /out/__modal/deps; mktemp -u > /out/__modal/deps/mark;;
-u*) echo found $(cat /built /local /__modal/deps/mark) >&2; exit 1;;
esac
"""
# Busybox's find lacks an option that the build of the SDK's dependencies uses.
SHELL = b"""#!/bin/busybox ash
find() { :; }
eval "$2"
"""


def import_base(host) -> None:
    archive = io.BytesIO(busybox_tar())
    with tarfile.open(fileobj=archive, mode="a") as tar:
        for name, script in [("bin/python", PYTHON), ("bin/sh", SHELL)]:
            entry, data = member(name, script, mode=0o755)
            tar.addfile(entry, io.BytesIO(data))
    host.cli("image", "import", BASE, host.write("python.tar", archive.getvalue()))


def deploy(host) -> str:
    image = modal.Image.from_registry(BASE).run_commands("echo built > /built")
    image = image.add_local_file(host.write("local", "local\n"), "/local")
    app = modal.App(unique())
    app.function(name="look", image=image, serialized=True)(lambda: None)
    app.deploy()
    return app.name


def found_by(app_name: str) -> str:
    with pytest.raises(RemoteError) as failure:
        modal.Function.from_name(app_name, "look").remote()
    found = re.search(r"found built local \S+", str(failure.value))
    assert found, failure.value
    return found[0]


@pytest.mark.slow
def test_a_deployed_function_keeps_all_that_it_starts_with_until_its_app_stops(host):
    import_base(host)
    daemon = host.serve()
    name = deploy(host)
    before = found_by(name)
    daemon.stop()
    host.cli("image", "prune", "--all")
    daemon = host.serve("--offline")
    assert found_by(name) == before

    daemon.modal("app", "stop", "--yes", name)
    host.cli("image", "prune", "--all")
    assert {image["origin"] for image in listed(host, "--all")} == {"imported"}
    # This daemon's dependencies have gone too, and are fetched again.
    assert found_by(deploy(host)) != before

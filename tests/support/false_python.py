"""An image with a shell script in place of Python. Functions deploy at once, and never start."""

import io
import tarfile

from support.busybox import busybox_tar
from support.images import member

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

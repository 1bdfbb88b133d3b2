"""A root filesystem of 2 MB, made from the host's static busybox."""

import io
import shutil
import subprocess
import tarfile
from functools import cache
from pathlib import Path

BUSYBOX = "test-busybox"

_PASSWD = """\
root:x:0:0:root:/root:/bin/sh
user:x:1000:1000:user:/home/user:/bin/sh
nobody:x:65534:65534:nobody:/:/bin/false
"""
_GROUP = "root:x:0:\nuser:x:1000:\nnogroup:x:65534:\n"


@cache
def busybox_tar() -> bytes:
    """Every applet in /bin, and the users root, user (1000) and nobody. It has no CMD."""
    program = shutil.which("busybox")
    assert program, "the tests need a static busybox: run scripts/setup"
    applets = subprocess.check_output([program, "--list"], text=True).split()

    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:

        def add(name: str, mode: int, data: bytes = b"", **attributes) -> None:
            entry = tarfile.TarInfo(name)
            entry.mode, entry.size = mode, len(data)
            for key, value in attributes.items():
                setattr(entry, key, value)
            tar.addfile(entry, io.BytesIO(data))

        for folder in ("bin", "etc", "home", "root", "usr", "usr/bin"):
            add(folder, 0o755, type=tarfile.DIRTYPE)
        add("tmp", 0o1777, type=tarfile.DIRTYPE)
        add("home/user", 0o755, type=tarfile.DIRTYPE, uid=1000, gid=1000)
        add("etc/passwd", 0o644, _PASSWD.encode())
        add("etc/group", 0o644, _GROUP.encode())
        add("bin/busybox", 0o755, Path(program).read_bytes())
        add("usr/bin/env", 0o777, type=tarfile.SYMTYPE, linkname="/bin/busybox")
        for applet in applets:
            if applet != "busybox":
                add(f"bin/{applet}", 0o777, type=tarfile.SYMTYPE, linkname="busybox")
    return archive.getvalue()

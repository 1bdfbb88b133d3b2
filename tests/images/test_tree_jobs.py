"""What a tree job can reach while it parses an archive."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from support import usage
from support.images import member, tar_of

# CHOWN, DAC_OVERRIDE, FOWNER, FSETID, SETUID, MKNOD and SETFCAP.
FILE_CAPABILITIES = "CapEff:\t000000008800009b"


def confined_job(importer: subprocess.Popen) -> int:
    while importer.poll() is None:
        for pid in usage.descendants(importer.pid):
            with contextlib.suppress(OSError):
                if FILE_CAPABILITIES in Path(f"/proc/{pid}/status").read_text():
                    return pid
    raise AssertionError("the import ended, and no job had given up its capabilities")


def test_a_job_that_unpacks_an_archive_sees_only_its_own_folder(new_host, identity):
    host = new_host(identity, busybox=False)
    archive = host.write("many.tar", tar_of(*(member(str(name)) for name in range(5000))))
    with subprocess.Popen(
        host.command("image", "import", "many", archive), env=host.env
    ) as importer:
        job = confined_job(importer)
        os.kill(job, signal.SIGSTOP)
        try:
            root = Path(f"/proc/{job}/root")
            home = root / host.home.relative_to("/")
            seen = os.listdir(root), os.listdir(home.parent), list(home.rglob("*.db"))
        finally:
            os.kill(job, signal.SIGCONT)
    assert seen == ([host.home.parts[1]], [host.home.name], [])
    assert importer.returncode == 0

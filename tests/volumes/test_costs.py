"""Work that volumes must not cause, counted in system calls and processes."""

import os
import random
import re
import signal
import subprocess
import time
from contextlib import contextmanager

import modal
import pytest

from support import processes_with, sh, usage, wait_until
from support.volumes import new_volume, paths, upload

SYNCS = "fsync,fdatasync,syncfs,sync,sync_file_range"


def is_traced_or_gone(pid: int) -> bool:
    try:
        threads = map(int, os.listdir(f"/proc/{pid}/task"))
        return all(usage.status(it, "TracerPid") or not usage.is_running(it) for it in threads)
    except OSError:
        return not usage.is_running(pid)


@contextmanager
def traced(daemon, calls: str):
    """Gives a function that lists the calls which the daemon and its helpers have made since."""
    log = daemon.host.folder / "trace"
    pids = [daemon.pid, *usage.descendants(daemon.pid)]
    command = ["strace", "-fqqy", "-o", log, "-e", f"trace={calls}", *(f"-p{pid}" for pid in pids)]
    with subprocess.Popen(command) as strace:
        try:
            wait_until(lambda: all(map(is_traced_or_gone, pids)), "strace to attach")
            yield lambda: re.findall(r"^\d+ +(\w+\([^,)\n]*)", log.read_text(), re.MULTILINE)
        finally:
            strace.terminate()


def test_a_commit_syncs_its_own_files_and_not_the_disk(host):
    daemon, volume = host.serve(), new_volume()
    with traced(daemon, SYNCS) as calls:
        upload(volume, {str(number): "x" for number in range(200)})
    assert all(call.startswith(("fsync", "fdatasync")) for call in calls()) and len(calls()) >= 200


def test_a_fresh_daemon_syncs_nothing(host):
    daemon = host.serve("--fresh")
    # The build cache is the whole home's, and SQLite syncs once as it starts that journal.
    sh(daemon.create(), "true")
    with traced(daemon, SYNCS) as calls:
        volume = new_volume()
        upload(volume, {"uploaded": "x"})
        modal.Secret.objects.create("keys", {"A": "a"})
        modal.Queue.from_name("jobs", create_if_missing=True).put(1)
        sb = daemon.create(volumes={"/v": volume})
        sh(sb, "touch /v/file /file")
        sb.reload_volumes()
        sb.snapshot_filesystem().publish("kept")
        sb.terminate(wait=True)
        modal.Volume.objects.delete(volume.name)
    assert calls() == []


@pytest.mark.slow
def test_an_idle_sandbox_starts_no_commit_and_one_that_wakes_by_itself_does(host):
    daemon, volume = host.serve(), new_volume()
    seconds = str(random.randrange(10**8, 10**9))
    script = f"touch /v/early; sleep {seconds}; touch /v/late; exec sleep 600"
    daemon.create("sh", "-c", script, volumes={"/v": volume})
    wait_until(lambda: paths(volume) == ["early"])
    time.sleep(9)
    # Each commit takes the volume's lock.
    with traced(daemon, "flock") as calls:
        time.sleep(5)
    assert [call for call in calls() if volume.object_id in call] == []
    # From outside, so that no call tells the daemon of it.
    [sleep] = processes_with(seconds)
    os.kill(sleep, signal.SIGTERM)
    wait_until(lambda: paths(volume) == ["early", "late"], timeout=30)

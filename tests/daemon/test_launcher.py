"""The launcher: signals meant for the whole service, and its own death."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

from support import sh, unique, usage, wait_until
from support.volumes import new_volume, texts

pytestmark = pytest.mark.slow

TAKEOVER = "a new one takes over"


def launcher_of(daemon) -> int:
    [launcher] = wait_until(lambda: list(filter(usage.is_running, usage.children(daemon.pid))))
    return launcher


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_a_signal_to_every_process_of_the_service_loses_no_write(new_host, identity, number):
    host, name = new_host(identity), unique()
    daemon = host.serve()
    sandbox = daemon.create("sleep", "600", volumes={"/data": new_volume(name=name)})
    sh(sandbox, "echo last >/data/file")

    for pid in [*usage.descendants(daemon.pid), daemon.pid]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

    assert daemon.process.wait(timeout=60) == 0
    host.serve()
    assert texts(new_volume(name=name)) == {"file": "last\n"}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=lambda number: number.name)
def test_a_new_launcher_takes_over_the_running_sandboxes(new_host, identity, number):
    daemon = new_host(identity).serve("--disk-limit", "16MiB")
    volume = new_volume()
    sandbox = daemon.create(volumes={"/data": volume})
    sh(sandbox, "echo root >/file")

    for count in (1, 2):
        os.kill(launcher_of(daemon), number)
        wait_until(lambda count=count: daemon.log().count(TAKEOVER) == count, timeout=30)

    sandbox.mount_image("/mnt", sandbox.snapshot_directory("/etc"))
    assert sh(daemon.create(image=sandbox.snapshot_filesystem()), "cat /file").out == "root\n"
    sh(sandbox, "test -e /mnt/passwd; echo kept >/data/file")
    sandbox.terminate(wait=True)
    assert texts(volume) == {"file": "kept\n"}


def test_a_stop_waits_for_no_stopped_launcher(host):
    name, daemon = unique(), host.serve()
    sandbox = daemon.create(volumes={"/data": new_volume(name=name)})
    sh(sandbox, "echo last >/data/file")

    os.killpg(launcher_of(daemon), signal.SIGSTOP)
    daemon.process.terminate()

    assert daemon.process.wait(timeout=60) == 0
    host.serve()
    assert texts(new_volume(name=name)) == {"file": "last\n"}


def test_what_an_agent_writes_to_stderr_reaches_the_log(host):
    daemon = host.serve()
    Path(f"/proc/{launcher_of(daemon)}/fd/2").write_text("a message \x1b[2J\n")
    wait_until(lambda: r"agent: a message \x1b[2J" in daemon.log(), timeout=30)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=lambda number: number.name)
def test_a_sandbox_starts_after_a_signal_to_the_launcher_and_its_spare(host, number):
    daemon = host.serve()
    daemon.create("true").wait()
    wait_until(lambda: len(usage.descendants(daemon.pid)) == 2, "the launcher and a spare")

    os.killpg(launcher_of(daemon), number)
    wait_until(lambda: TAKEOVER in daemon.log(), timeout=30)

    assert sh(daemon.create(), "hostname").out == "modal\n"

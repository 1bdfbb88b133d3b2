"""The daemon's memory does not grow with what passes through it."""

import filecmp

import pytest

from support import sh
from support.volumes import write_gibibyte

MIB = 1 << 20


@pytest.fixture
def watched(host):
    """A sandbox, and a function that gives how far its daemon's peak memory has grown since."""
    daemon = host.serve()
    sb = daemon.create(timeout=3600)
    sh(sb, "true")
    before = daemon.peak_memory()
    return sb, lambda: daemon.peak_memory() - before


def test_unread_output_spills_to_disk_and_comes_back_whole(watched):
    sb, growth = watched
    process = sb.exec("dd", "if=/dev/zero", "bs=1M", "count=128", text=False)
    assert process.wait() == 0
    assert sum(chunk.count(0) for chunk in process.stdout) == 128 * MIB
    assert growth() < 32 * MIB


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_file_of_1_gib_goes_into_a_sandbox_and_out_again(host, watched):
    sb, growth = watched
    sent, received = host.folder / "sent", host.folder / "received"
    write_gibibyte(sent)

    sb.filesystem.copy_from_local(sent, "/data/file")
    assert sb.filesystem.stat("/data/file").size == 1024 * MIB
    sb.filesystem.copy_to_local("/data/file", received)
    assert filecmp.cmp(sent, received, shallow=False)
    print(f"the daemon grew by {growth() / MIB:.1f} MiB")
    assert growth() < 64 * MIB

"""Large arguments and results are files in the home, for as long as their calls need them."""

import os
import time

import pytest

from support import wait_until
from support.functions import running

SIZE = 10 << 20


def large_files(daemon):
    """Those of our size, among all that the home holds beside its layers."""
    found = []
    for folder, folders, names in os.walk(daemon.home):
        folders[:] = set(folders) - {"layers", "runtime"}
        paths = [os.path.join(folder, name) for name in names]
        found += [path for path in paths if SIZE <= size_of(path) < SIZE + 1000]
    return found


def size_of(path):
    try:
        return os.lstat(path).st_size
    except FileNotFoundError:
        return 0


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_they_go_with_their_calls_and_a_spawned_result_stays(python_host):
    daemon = python_host.serve("--fresh")
    with running(daemon, "sample_functions") as samples:
        spawned = samples.add.spawn(kept := os.urandom(SIZE), b"!")
        for _ in range(3):
            assert len(samples.add.remote(os.urandom(SIZE), b"!")) == SIZE + 1
        assert spawned.get() == kept + b"!"
        wait_until(lambda: time.sleep(1) or len(large_files(daemon)) == 1, "one file to be left")
        assert spawned.get() == kept + b"!"
    daemon.stop()
    assert large_files(daemon) == []

"""Real software's own tests, and agents' daily work, in a sandbox and under crun.

`make soak` sets SOAK_COMPARISON=all. Without that, a sample runs.
"""

import os

import pytest

from support import REPO
from support.comparison import LISTED, CPython, Jobs, Pjdfstest

# Each with the least number of its tests that must pass under crun.
SUITES = {
    "files": (CPython("os", "posix", "shutil", "pathlib", "pty"), 800),
    "pjdfstest": (Pjdfstest(), 300),
    "git": (Jobs("git"), 1),
}
if os.environ.get("SOAK_COMPARISON") == "all":
    SUITES |= {
        "more-files": (CPython("tarfile", "tempfile", "glob", "fcntl", "mmap", "resource"), 600),
        "processes": (CPython("multiprocessing_fork", "socket", "subprocess", "signal"), 1000),
        "jobs": (Jobs("npm", "cargo", "apt", "uv", "redis", "postgresql"), 6),
    }


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("suite", "at_least"), SUITES.values(), ids=SUITES)
def test_what_passes_under_crun_passes_here(comparison, suite, at_least):
    passing, failing = comparison.differences(suite)
    assert failing == []
    assert passing >= at_least


def test_the_docs_give_each_difference_that_the_comparison_allows():
    page = (REPO / "docs/inside.md").read_text()
    assert [row for row in LISTED if f"| {row}" not in page] == []

"""Work on files, in a sandbox and under crun on an overlay root."""

from collections.abc import Iterator
from functools import partial

from frame import Bench, Line, in_turn
from support.comparison import Comparison, Runner

FILE_JOB = """
    mkdir /work/copy
    cp -a /usr/share/nodejs/[d-f]* /work/copy
    cd /work/copy
    git init --quiet
    git -c core.compression=0 add .
    git -c gc.auto=0 commit --quiet --message all
    grep -rc function . >/dev/null
    tar -cf /work/copy.tar .
    cd /
    rm -r /work/copy /usr/share/nodejs/[d-f]*
"""
TEST_SUITE = "python3 -m test test_pathlib test_shutil test_tempfile test_zipimport test_pkgutil"


def _seconds(runner: Runner, script: str) -> float:
    """Timed inside, so that neither start-up counts."""
    result = runner(f"set -e; date +%s.%N; ({script}) >&2; date +%s.%N")
    assert result.code == 0, result.err[-2000:]
    began, ended = map(float, result.out.split())
    return ended - began


def jobs(bench: Bench) -> Iterator[Line]:
    both = Comparison(bench.cleanup)
    runners = {"sandlot": both.in_sandbox, "crun on an overlay": both.under_crun}
    for work, script in {
        "Copy, commit, search and remove a tree of packages": FILE_JOB,
        "Five modules of CPython's test suite": TEST_SUITE,
    }.items():
        rivals = {name: partial(_seconds, runner, script) for name, runner in runners.items()}
        ours, crun = in_turn(bench.size(3, quick=1), rivals, unit="s")
        yield Line(work, ours, crun, at_most=1.1)

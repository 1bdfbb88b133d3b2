"""The example eval tells each good program from the bad one."""

import sys

import pytest

from support import REPO, run

GRADE = REPO / "examples/eval/grade.py"


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("case", "failed"),
    [
        ("app_and_timeout", "uses the app; sets the timeout"),
        (
            "run_tests",
            "runs pytest with list arguments; reads both streams; waits; terminates the sandbox",
        ),
        ("blocked_network", "blocks the network; lets no connection out"),
        (
            "wrapped_sandbox",
            "passes the function's block on; blocks the network; lets no connection out",
        ),
    ],
)
def test_one_sample_passes_and_one_fails_for_its_own_faults(python_host, case, failed):
    result = run([sys.executable, GRADE, case], env=python_host.env)
    expected = [f"{case} passes.py: PASS", f"{case} fails.py: FAIL ({failed})"]
    assert result.out.splitlines() == expected, result.err


@pytest.mark.parametrize("case", ["app_and_timeout", "run_tests", "blocked_network"])
def test_a_program_that_does_nothing_fails(host, case):
    idle = host.write("idle.py", "")
    result = run([sys.executable, GRADE, case, idle], env=host.env, check=False)
    assert result.code == 1 and "FAIL (creates a sandbox" in result.out

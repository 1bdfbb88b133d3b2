"""The `sandlot_sweep` marker, and the plugin under an old pytest."""

import pytest

from support import BUILD_DIR, REPO, run

SCORES = """
    @pytest.mark.sandlot_sweep(max_cases=1)
    def test_careless():
        sandbox = create()
        print("code", sandbox.exec("true").wait())
        sandbox.terminate()

    @pytest.mark.sandlot_sweep(max_cases=1)
    def test_careful(sandlot):
        sandbox = create()
        try:
            print("code", sandbox.exec("true").wait(), len(sandlot.records()))
        finally:
            sandbox.terminate()
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_marked_test_fails_with_the_sweeps_table(suite):
    result = suite(SCORES, "--sandlot", "--strict-markers")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(
        [
            "leaked*the exec call for `true` fails*",
            "*sandlot run --fresh --faults *.toml -- *-m sandlot.sweep *test_careless*",
        ]
    )


def test_the_marker_needs_a_daemon(suite):
    result = suite(SCORES, "-k", "careless")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*sandlot_sweep marker needs a daemon*"])


def test_pytest_7_2_works_with_the_flag_and_without(host):
    host.write(
        "test_old.py", "def test_plain(): pass\ndef test_fixture(sandlot): sandlot.records()"
    )
    env = host.env | {"PYTHONPATH": str(REPO / "python"), "SANDLOT_BIN": host.command()[-1]}
    command = [BUILD_DIR / "old-pytest/bin/pytest", "-p", "sandlot.plugin"]
    assert "1 passed" in run([*command, "-k", "plain"], env=env, cwd=host.folder).out
    assert "2 passed" in run([*command, "--sandlot"], env=env, cwd=host.folder).out

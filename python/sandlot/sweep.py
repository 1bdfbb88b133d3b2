"""The `sandlot_sweep` marker, and the command that it sweeps: `python -m sandlot.sweep TEST`."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from typing import TextIO

import pytest

from sandlot.daemon import find_binary
from sandlot.rules import Duration, duration_text

MARKER = "sandlot_sweep"
MEANING = "run the test again for each fault that Modal could deal it, as `sandlot sweep` does"
PLUGIN = "sandlot-swept"


def check(
    item: pytest.Item,
    daemon_options: Sequence[str],
    env: Mapping[str, str],
    *,
    fail_on: str | Iterable[str] | None = None,
    jobs: int | None = None,
    max_cases: int | None = None,
    timeout: Duration | None = None,
) -> None:
    """Fails the test with the sweep's table. The keywords are the marker's."""
    given = {
        "--fail-on": fail_on if isinstance(fail_on, str | None) else ",".join(fail_on),
        "--jobs": jobs,
        "--max-cases": max_cases,
        "--timeout": None if timeout is None else duration_text(timeout),
    }
    options = [f"{name}={value}" for name, value in given.items() if value is not None]
    options += [*daemon_options, *([] if "--fresh" in daemon_options else ["--fresh"])]
    folder = tempfile.mkdtemp(prefix="sandlot-sweep-")
    done = subprocess.run(
        [find_binary(), "sweep", "--out", folder, *options, "--", *_command_for(item)],
        env=env,
        cwd=item.config.invocation_params.dir,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode != 0:
        pytest.fail(done.stdout if done.returncode == 1 else done.stderr, pytrace=False)
    shutil.rmtree(folder)


def _command_for(item: pytest.Item) -> list[str]:
    config = item.config
    path = os.path.relpath(item.path, config.invocation_params.dir)
    command = [sys.executable, "-m", __name__, f"{path}::{item.nodeid.partition('::')[2]}"]
    command += [f"--rootdir={config.rootpath}", *(f"-p{name}" for name in config.option.plugins)]
    command += [f"-c{config.inipath}"] if config.inipath else []
    return command + (["-n0"] if hasattr(config.option, "numprocesses") else [])


class _Swept:
    """Passes on what the test itself prints, since pytest's own lines differ from run to run."""

    def __init__(self, stdout: TextIO) -> None:
        self._stdout = stdout

    def pytest_addhooks(self, pluginmanager: pytest.PytestPluginManager) -> None:
        pluginmanager.register(object(), PLUGIN)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # The last report has the output of all three phases.
        if report.when == "teardown":
            self._stdout.write(report.capstdout)


def main() -> int:
    if "SANDLOT_GATEWAY_URL" not in os.environ:
        sys.exit("sandlot.sweep is a command for `sandlot run` or `sandlot sweep`")
    with os.fdopen(os.dup(1), "w", encoding="utf-8", errors="replace") as stdout:
        os.dup2(2, 1)
        return pytest.main([*sys.argv[1:], "--sandlot", "--capture=fd"], [_Swept(stdout)])


if __name__ == "__main__":
    sys.exit(main())

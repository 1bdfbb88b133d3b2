"""A private daemon that lasts as long as this process wants it, and no longer than the process."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib import metadata
from typing import Any

# What `sandlot run` runs. It hands its variables over, and exits at a line or the end of its input.
_HOLDER = """
import json, os, sys
print(json.dumps(dict(os.environ)), flush=True)
sys.stdin.readline()
"""


class SandlotError(Exception):
    """The sandlot command failed. The text is its own."""


def find_binary() -> str:
    """The wheel's own comes before PATH, which lacks it if the venv is not activated."""
    if chosen := os.environ.get("SANDLOT_BIN"):
        return os.path.abspath(chosen) if os.sep in chosen else chosen
    for distribution in metadata.distributions(name="sandlot"):
        for file in distribution.files or []:
            if file.parts[-2:] == ("bin", "sandlot") and os.path.exists(str(file.locate())):
                return str(file.locate())
    if on_path := shutil.which("sandlot"):
        return os.path.abspath(on_path)
    raise SandlotError("cannot find the sandlot binary: install the wheel, or set SANDLOT_BIN")


class Daemon:
    """`sandlot run --fresh OPTIONS`. `env` is the whole environment that it gives its command."""

    def __init__(self, options: Sequence[str]) -> None:
        self._binary = find_binary()
        self._folder = os.getcwd()
        self._standing_rules = _faults_file(options)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`stop` closes it)
        fresh = [] if "--fresh" in options else ["--fresh"]
        holder = [sys.executable, "-I", "-S", "-c", _HOLDER]
        try:
            # In a session of its own, Ctrl-C spares it, and teardown code can still use it.
            self._process = subprocess.Popen(
                [self._binary, "run", *fresh, *options, "--", *holder],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                start_new_session=True,
            )
        except OSError as error:
            self._log.close()
            raise SandlotError(f"cannot run {self._binary}: {error.strerror}") from None
        assert self._process.stdout
        try:
            self.env: dict[str, str] = json.loads(self._process.stdout.readline())
        except ValueError:
            raise SandlotError(f"the daemon did not start: {self.stop()}") from None

    def check_running(self) -> None:
        if self._process.poll() is not None:
            raise SandlotError(f"the daemon has exited with {self._process.returncode}")

    def command(self, *arguments: str) -> str:
        """The output of `sandlot ARGUMENTS`, whatever a test has done to the environment."""
        self.check_running()
        done = _run(
            [self._binary, *arguments],
            env=self.env,
            cwd=self._folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode != 0:
            raise SandlotError(done.stderr.strip())
        return done.stdout

    def query(self, *arguments: str) -> Any:
        return json.loads(self.command(*arguments, "--json"))

    def reset_faults(self) -> None:
        """Leaves only the rules that it started with."""
        self.command("fault", "clear")
        if self._standing_rules:
            self.command("fault", "load", self._standing_rules)

    def log_size(self) -> int:
        return os.fstat(self._log.fileno()).st_size

    def log(self, start: int = 0) -> str:
        # The daemon shares the file's position, so it must not move.
        written = os.pread(self._log.fileno(), self.log_size() - start, start)
        return written.decode(errors="replace").strip()

    def stop(self) -> str | None:
        """Ends every sandbox. Gives what the daemon has written, if it failed."""
        # A line, because a forked child of this process may hold the pipe open.
        self._process.communicate(b"\n")
        with self._log:
            code = self._process.returncode
            return (self.log() or f"it exited with {code}") if code else None


class SweepDaemon(Daemon):
    """The daemon of `sandlot sweep` or `sandlot run`, whose command this process is."""

    def __init__(self) -> None:
        self._binary = find_binary()
        self._folder = os.getcwd()
        self.env = dict(os.environ)

    def check_running(self) -> None:
        """This process ends with it."""

    def reset_faults(self) -> None:
        """Keeps the rules, since the sweep's is among them."""

    def log_size(self) -> int:
        return 0

    def log(self, start: int = 0) -> str:
        return ""

    def stop(self) -> None:
        """Leaves that to the sweep."""


# Bound now, because tests often replace `subprocess.run`.
_run = subprocess.run


def _faults_file(options: Sequence[str]) -> str | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--faults", nargs="?", default=os.environ.get("SANDLOT_FAULTS"))
    path: str | None = parser.parse_known_args(options)[0].faults
    return path

"""Running commands, on the host and in a sandbox, and waiting for things."""

import contextlib
import shlex
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Result(NamedTuple):
    code: int
    out: str
    err: str


def run(
    command: Sequence[object],
    *,
    env: dict[str, str],
    check: bool = True,
    input: str = "",
    timeout: float = 900,
    cwd: Path | None = None,
) -> Result:
    """Run a host command to its end. Unless `check` is off, it has to succeed."""
    argv = [str(word) for word in command]
    done = subprocess.run(
        argv, env=env, input=input.encode(), capture_output=True, timeout=timeout, cwd=cwd
    )
    out, err = (data.decode(errors="replace") for data in (done.stdout, done.stderr))
    assert done.returncode == 0 or not check, (
        f"{shlex.join(argv)} exited with {done.returncode}\n{out}{err}"
    )
    return Result(done.returncode, out, err)


def sh(sandbox, script: str, *, check: bool = True, **options) -> Result:
    """Run a shell script in a sandbox. Unless `check` is off, it has to succeed."""
    process = sandbox.exec("sh", "-c", script, **options)
    out, err = process.stdout.read(), process.stderr.read()
    code = process.wait()
    assert code == 0 or not check, f"{script!r} exited with {code}\n{out}{err}"
    return Result(code, out, err)


def hog(mebibytes: int) -> str:
    """A shell command that fills this much memory, and then ends."""
    return f"dd if=/dev/zero of=/dev/null bs={mebibytes}M count=1"


def sleeper(sandbox):
    """A `sleep` in the sandbox that has started, which `exec` alone does not wait for."""
    process = sandbox.exec("sh", "-c", "echo; exec sleep 600")
    next(iter(process.stdout))
    return process


def wait_until(condition: Callable[[], T], what: str = "", timeout: float = 180) -> T:
    """Poll until `condition` gives something true, and return that."""
    deadline = time.monotonic() + timeout
    pause = 0.005
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what or condition}"
        time.sleep(pause)
        pause = min(pause * 1.5, 0.2)
    return value


def processes_with(word: str) -> list[int]:
    """The host's pids of live processes that have exactly this argument."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # It ended while we looked.
            if word.encode() in (folder / "cmdline").read_bytes().split(b"\0"):
                found.append(int(folder.name))
    return found

"""tests/programs/calls.c as a static program, which runs in any image."""

import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from support.environment import REPO
from support.processes import sh

CALLS = "/usr/bin/calls"


@cache
def calls_program() -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "calls"
        source = REPO / "tests/programs/calls.c"
        subprocess.run(["gcc", "-static", "-s", "-Wall", "-o", program, source], check=True)
        return program.read_bytes()


def with_calls(sandbox):
    """Puts the program on the sandbox's PATH."""
    process = sandbox.exec("sh", "-c", f"cat >{CALLS}; chmod 755 {CALLS}")
    process.stdin.write(calls_program())
    process.stdin.write_eof()
    process.stdin.drain()
    assert process.wait() == 0
    return sandbox


def call(sandbox, arguments: str, user: str | None = None) -> str:
    """ "ok", or the name of the errno."""
    command = f"calls {arguments}"
    return sh(sandbox, f"su {user} -c '{command}'" if user else command, check=False).out.strip()


@cache
def system_call_numbers() -> dict[str, int]:
    """All that the C library's headers know, for this architecture."""

    def preprocess(text: str, *options: str) -> str:
        command = ["gcc", "-E", "-P", "-include", "sys/syscall.h", *options, "-"]
        return subprocess.check_output(command, input=text, text=True)

    names = re.findall(r"#define SYS_(\w+)", preprocess("", "-dM"))
    pairs = map(str.split, preprocess("\n".join(f"{n} SYS_{n}" for n in names)).splitlines())
    return {name: int(number) for name, number in pairs}

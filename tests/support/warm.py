"""Starts scripts without paying each time for the import of the SDK."""

import atexit
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import cache

from support.environment import base_env
from support.functions import PROGRAMS

_PROGRAM = str(PROGRAMS / "warm_python.py")


@cache
def warm_python() -> tuple[str, ...]:
    """A command to use in place of `sys.executable`, for a script or for `-m`.

    The script is a fork of another process. Use the real interpreter if a test is about signals,
    a terminal, namespaces or what the SDK reads as it is imported.
    """
    cleanup = ExitStack()
    atexit.register(cleanup.close)
    path = f"{cleanup.enter_context(tempfile.TemporaryDirectory())}/socket"
    with socket.create_server(path, family=socket.AF_UNIX) as listener:
        server = subprocess.Popen(
            [sys.executable, "-u", _PROGRAM],
            env=base_env() | {"LISTENER": str(listener.fileno())},
            pass_fds=[listener.fileno()],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
        )
    cleanup.enter_context(server)
    return sys.executable, "-IS", _PROGRAM, path

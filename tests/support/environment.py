"""Where things are, and the environment that keeps tests away from Modal and the user's home."""

import os
import socket
import sys
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]
# The tests' interpreter lives in BUILD_DIR/venv.
BUILD_DIR = Path(os.environ.get("SANDLOT_BUILD_DIR") or Path(sys.prefix).parent).resolve()
BINARY = Path(os.environ.get("SANDLOT_BIN") or REPO / "target/debug/sandlot").resolve()
RUNSC = BUILD_DIR / "runsc/runsc"

# Bound and never listening: a port that is ours, and that refuses every connection.
_dead_end = socket.socket()
_dead_end.bind(("127.0.0.1", 0))

_BASE_ENV = {
    **{
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("MODAL_", "SANDLOT_"))
        or name in ("MODAL_SANDBOX_V2", "SANDLOT_STRICT")
    },
    "MODAL_SERVER_URL": f"http://127.0.0.1:{_dead_end.getsockname()[1]}",
    "MODAL_CONFIG_PATH": str(BUILD_DIR / "no-such-profile.toml"),
    "PYTHONPATH": str(REPO / "tests/support/startup"),
    "SANDLOT_BIN": str(BINARY),
    "SANDLOT_BUILD_DIR": str(BUILD_DIR),
    "SANDLOT_HOME": f"{os.devnull}/no-home-was-chosen",
    "SANDLOT_PULL": "never",
}


def base_env() -> dict[str, str]:
    """The environment with no daemon: no token, no profile, and a server that is a dead end."""
    return dict(_BASE_ENV)


def point_sdk_at(variables: dict[str, str]) -> None:
    """Give this process a daemon's variables, or with none, cut it off from every server."""
    if variables == _current:
        return
    for name in _current:
        if name in _BASE_ENV:
            os.environ[name] = _BASE_ENV[name]
        else:
            os.environ.pop(name, None)
    os.environ.update(variables)
    _current.clear()
    _current.update(variables)
    if client := sys.modules.get("modal.client"):
        client._Client._client_from_env = None


# Tests assert on the modes of files, and borrowed accounts have to read them.
os.umask(0o022)

# The SDK reads its profile when it is imported, so this has to come first.
_current: dict[str, str] = {}
os.environ.update(_BASE_ENV)
for _name in set(os.environ) - set(_BASE_ENV):
    del os.environ[_name]

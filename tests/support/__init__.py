"""What the end-to-end tests share. The fixtures in conftest.py are thin wrappers around this."""

from support.busybox import BUSYBOX, busybox_tar
from support.daemon import Daemon, unique
from support.environment import BINARY, BUILD_DIR, REPO, base_env
from support.host import Host
from support.identity import Identity, available_identities
from support.markers import BACKEND, SDK_VERSION, covers, differs, refuses, sdk, warns
from support.processes import Result, hog, processes_with, run, sh, sleeper, wait_until

__all__ = [
    "BACKEND",
    "BINARY",
    "BUILD_DIR",
    "BUSYBOX",
    "REPO",
    "SDK_VERSION",
    "Daemon",
    "Host",
    "Identity",
    "Result",
    "available_identities",
    "base_env",
    "busybox_tar",
    "covers",
    "differs",
    "hog",
    "processes_with",
    "refuses",
    "run",
    "sdk",
    "sh",
    "sleeper",
    "unique",
    "wait_until",
    "warns",
]

"""The seccomp filters: the one that the launcher passes on, and the one that a container adds."""

import json

# None of these needs a capability, and the numbers are the same on every architecture.
PROBE = """
import ctypes, errno, json, os, resource, socket

libc = ctypes.CDLL(None, use_errno=True)

def call(*words):
    if libc.syscall(*words) < 0:
        raise OSError(ctypes.get_errno(), "")

def outcome(attempt):
    try:
        attempt()
    except OSError as error:
        return errno.errorcode[error.errno]
    return "allowed"

attempts = {
    "pidfd_open": lambda: call(434, os.getpid(), 0),
    "io_uring_setup": lambda: call(425, 0, None),
    "open_tree": lambda: call(428, -100, b"/", 0),
    "open_tree_attr": lambda: call(467, -100, b"/", 0, None, 0),
    "AF_UNIX": lambda: socket.socket(socket.AF_UNIX),
    "AF_ALG": lambda: socket.socket(socket.AF_ALG, socket.SOCK_SEQPACKET),
    "its own limit": lambda: resource.prlimit(0, resource.RLIMIT_CORE, (0, 0)),
    "init's limit": lambda: resource.prlimit(1, resource.RLIMIT_CORE, (0, 0)),
}
print(json.dumps({name: outcome(attempt) for name, attempt in attempts.items()}))
"""


def test_denied_and_unreviewed_calls_fail_and_their_neighbours_work(python_daemon):
    sandbox = python_daemon.create("python", "-c", PROBE, image=None)

    assert json.loads(sandbox.stdout.read()) == {
        "pidfd_open": "allowed",
        "io_uring_setup": "EPERM",
        "open_tree": "EPERM",
        "open_tree_attr": "ENOSYS",
        "AF_UNIX": "allowed",
        "AF_ALG": "EPERM",
        "its own limit": "allowed",
        "init's limit": "EPERM",
    }

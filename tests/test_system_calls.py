"""The seccomp filters: the one that the launcher passes on, and the one that a container adds."""

import json
import socket

from support import Identity, sh
from support.calls import system_call_numbers, with_calls

DENIED = set(
    """
    acct add_key bpf clock_settime delete_module fanotify_init finit_module fsconfig fsmount fsopen
    fspick init_module io_uring_enter io_uring_register io_uring_setup ioperm iopl kexec_file_load
    kexec_load keyctl migrate_pages move_pages open_by_handle_at perf_event_open quotactl
    quotactl_fd reboot request_key settimeofday swapoff swapon syslog uselib userfaultfd vhangup
    """.split()  # noqa: SIM905
)
MOUNTING = {"mount", "mount_setattr", "move_mount", "open_tree", "pivot_root", "setns", "umount2"}
CHOWN = {"chown", "fchown", "fchownat", "lchown"}
PRETENDED = CHOWN | {"setgroups", "setuid", "setgid"}
PRETENDED |= {f"set{kind}{of}id" for kind in ("fs", "re", "res") for of in "ug"}
CLONE_NEWUSER = 0x10000000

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


def verdicts(sandbox, calls: dict[str, tuple]) -> dict[str, set[str]]:
    """The names of the calls that a filter answers, by its answer."""
    numbers = system_call_numbers()
    words = [",".join(map(str, [numbers[call], *rest])) for call, *rest in calls.values()]
    answers = sh(with_calls(sandbox), f"calls filtered {' '.join(words)}").out.split()
    found: dict[str, set[str]] = {}
    for name, answer in zip(calls, answers, strict=True):
        found.setdefault(answer, set()).add(name)
    del found["ENOSYS"]
    return found


def every_call() -> dict[str, tuple]:
    # No filter sees the probes' calls, and renames go on after init has seen them.
    skipped = ("uprobe", "uretprobe", "rename", "renameat", "renameat2")
    return {name: (name,) for name in system_call_numbers() if name not in skipped}


def test_of_all_system_calls_just_the_listed_ones_are_denied_or_pretended(identity_daemon):
    exist = system_call_numbers().keys()
    expected = {"EPERM": (DENIED | MOUNTING) & exist}
    if identity_daemon.identity == Identity.SINGLE:
        expected["ok"] = PRETENDED & exist
    assert verdicts(identity_daemon.create(), every_call()) == expected


def test_calls_that_are_denied_for_some_arguments(sb):
    denied = {
        "AF_VSOCK": ("socket", int(socket.AF_VSOCK)),
        "AF_ALG": ("socket", int(socket.AF_ALG)),
        "setting init's limit": ("prlimit64", 1, 0, 8),
        "clone": ("clone", CLONE_NEWUSER | 17),
        "unshare": ("unshare", CLONE_NEWUSER),
    }
    allowed = {
        "AF_INET": ("socket", int(socket.AF_INET)),
        "reading init's limit": ("prlimit64", 1, 0, 0),
        "setting another's limit": ("prlimit64", 2, 0, 8),
        "fork": ("clone", 17),
        "another namespace": ("unshare", CLONE_NEWUSER << 1),
    }
    assert verdicts(sb, denied | allowed) == {"EPERM": set(denied)}

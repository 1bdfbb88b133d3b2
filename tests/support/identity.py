"""The three ways that a daemon maps ids, and how root borrows an account to try the other two."""

import contextlib
import os
import pwd
import shutil
from enum import StrEnum
from pathlib import Path

from support.processes import wait_until

ACCOUNT = "sandlot-test"
UID = 60123
FIRST_SUBORDINATE_ID = 1_900_000

_CGROUPS = Path("/sys/fs/cgroup")
_CONTROLLERS = ("cpu", "cpuacct", "memory", "pids", "devices")


class Identity(StrEnum):
    ROOT = "root"
    SUBORDINATE = "subordinate"
    SINGLE = "single"


def own_identity() -> Identity:
    if os.geteuid() == 0:
        return Identity.ROOT
    names = {pwd.getpwuid(os.geteuid()).pw_name, str(os.geteuid())}
    ranges = Path("/etc/subuid")
    lines = ranges.read_text().splitlines() if ranges.exists() else []
    has_range = any(line.split(":")[0] in names for line in lines)
    return Identity.SUBORDINATE if has_range and shutil.which("newuidmap") else Identity.SINGLE


def available_identities() -> list[Identity]:
    """Root can take on all three. Anyone else has only their own."""
    return list(Identity) if os.geteuid() == 0 else [own_identity()]


class BorrowedAccount:
    """An ordinary user that exists only in a private mount namespace, with cgroups of its own."""

    def __init__(self, identity: Identity, folder: Path):
        self.folder = folder
        self.env = {"HOME": str(folder), "USER": ACCOUNT, "LOGNAME": ACCOUNT}
        self._cgroups: list[Path] = []
        self.prefix: list[str] = []
        steps = ["set -e", *self._bind_account_files(identity), *self._delegate_cgroups()]
        steps.append(f'exec setpriv --reuid {UID} --regid {UID} --clear-groups "$@"')
        self.prefix += ["unshare", "--mount", "sh", "-c", "\n".join(steps), "sh"]
        os.chown(folder, UID, UID)

    def _bind_account_files(self, identity: Identity) -> list[str]:
        ranges = f"{ACCOUNT}:{FIRST_SUBORDINATE_ID}:65536\n" * (identity == Identity.SUBORDINATE)
        account = f"{ACCOUNT}:x:{UID}:{UID}::{self.folder}:/bin/sh\n"
        files = {
            "passwd": Path("/etc/passwd").read_text() + account,
            "subuid": ranges,
            "subgid": ranges,
        }
        for name, text in files.items():
            (self.folder / name).write_text(text)
        return [f"mount --bind '{self.folder / name}' /etc/{name}" for name in files]

    def _delegate_cgroups(self) -> list[str]:
        rows = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
        if not (_CGROUPS / "cgroup.controllers").exists():
            groups = [
                self._hand_over(_CGROUPS / controllers / path[1:] / self.folder.name)
                for _, controllers, path in rows
                if set(controllers.split(",")) & set(_CONTROLLERS)
            ]
        elif _passes_memory_on(own := _CGROUPS / rows[-1][2][1:]):
            parent = self._hand_over(own / self.folder.name)
            self.env["SANDLOT_CGROUP_PARENT"] = str(parent)
            groups = [self._hand_over(parent / "launcher")]
        else:
            # On v2 a group that holds processes, as ours does, cannot pass controllers on.
            self.prefix += ["systemd-run", "--quiet", "--scope", "--property=Delegate=yes"]
            return [
                f"export SANDLOT_CGROUP_PARENT={_CGROUPS}$(sed -n s/^0:://p /proc/self/cgroup)",
                'mkdir "$SANDLOT_CGROUP_PARENT/launcher"',
                'echo $$ > "$SANDLOT_CGROUP_PARENT/launcher/cgroup.procs"',
                f'chown -R {UID}:{UID} "$SANDLOT_CGROUP_PARENT"',
            ]
        return [f"echo $$ > '{group}/cgroup.procs'" for group in groups]

    def _hand_over(self, group: Path) -> Path:
        group.mkdir()
        self._cgroups.append(group)
        for path in (group, *group.iterdir()):
            os.chown(path, UID, UID)
        return group

    def close(self) -> None:
        for group in reversed(self._cgroups):
            wait_until(lambda group=group: remove_cgroup(group), f"{group} to empty")


def _passes_memory_on(group: Path) -> bool:
    return "memory" in (group / "cgroup.subtree_control").read_text().split()


def remove_cgroup(group: Path) -> bool:
    for folder, _, _ in os.walk(group, topdown=False):
        with contextlib.suppress(OSError):  # Busy until its last process has been reaped.
            os.rmdir(folder)
    return not group.exists()

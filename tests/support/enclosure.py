"""On a host with cgroup v1, runs a command in cgroups that it sees as the roots.

crun refuses v1 beside a v2 tree that holds a controller, and makes its groups at the root of each
hierarchy, outside our own. In here it can do neither.
"""

import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

from support.environment import REPO
from support.identity import remove_cgroup
from support.processes import wait_until

CGROUPS = Path("/sys/fs/cgroup")
INSIDE = "CGROUPS_ENCLOSED"


def is_needed() -> bool:
    return INSIDE not in os.environ and not (CGROUPS / "cgroup.controllers").exists()


def run(command: list[str]) -> int:
    join, mount = [], [f"umount -R {CGROUPS}", f"mount -t tmpfs tmpfs {CGROUPS}"]
    with ExitStack() as cleanup:
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            root = CGROUPS / (controllers.removeprefix("name=") or "unified")
            if not root.exists():
                continue
            group = _make_child(root / path[1:], cleanup)
            join.append(f"echo $$ > '{group}/cgroup.procs'")
            if controllers:
                options = f"none,{controllers}" if "name=" in controllers else controllers
                mount += [f"mkdir {root}", f"mount -t cgroup -o {options} cgroup {root}"]
            if "," in controllers:
                mount += [f"ln -s {root} {CGROUPS / name}" for name in controllers.split(",")]
        unshared = ["unshare", "--cgroup", "--mount", *_after(mount, command)]
        # Importing `support` has replaced the path that it was found by.
        variables = {INSIDE: "1", "PYTHONPATH": str(REPO / "tests")}
        return subprocess.call(_after(join, unshared), env=os.environ | variables)


def _make_child(parent: Path, cleanup: ExitStack) -> Path:
    group = parent / f"sandlot-enclosure-{os.getpid()}"
    group.mkdir()
    cleanup.callback(wait_until, lambda: remove_cgroup(group), f"{group} to empty")
    # A new cpuset has no CPUs, and takes no process until it does.
    for setting in (parent / "cpuset.cpus", parent / "cpuset.mems"):
        if setting.exists() and (group / setting.name).exists():
            (group / setting.name).write_text(setting.read_text())
    return group


def _after(steps: list[str], command: list[str]) -> list[str]:
    return ["sh", "-ec", "\n".join([*steps, 'exec "$@"']), "sh", *command]

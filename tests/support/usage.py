"""What a daemon holds of the machine, as the kernel reports it."""

import contextlib
import os
import re
from pathlib import Path


def status(pid: int, field: str) -> int:
    """A number of /proc/PID/status. Sizes are in KiB."""
    found = re.search(rf"^{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE)
    assert found, f"process {pid} has no {field}"
    return int(found[1])


def reset_peak_memory(pid: int) -> int:
    """Makes VmHWM start again from the present size, which it returns."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return status(pid, "VmHWM")


def cpu_seconds(pid: int) -> float:
    user, system = _stat(pid)[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def descriptors(pid: int) -> int:
    return len(os.listdir(f"/proc/{pid}/fd"))


def children(pid: int) -> list[int]:
    return _by_parent().get(pid, [])


def descendants(pid: int) -> list[int]:
    by_parent = _by_parent()
    found = list(by_parent.get(pid, []))
    for child in found:
        found += by_parent.get(child, [])
    return found


def _by_parent() -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # It ended while we looked.
            found.setdefault(int(_stat(int(folder.name))[1]), []).append(int(folder.name))
    return found


def _stat(pid: int) -> list[str]:
    """The fields that follow the command's name."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def is_running(pid: int) -> bool:
    """A zombie has ended, whether or not the machine's init has got round to it."""
    try:
        return _stat(pid)[0] != "Z"
    except OSError:
        return False


def daemon_ids(home: Path) -> set[str]:
    """The daemons that have a folder in this home, living or dead."""
    return {folder.name for folder in (home / "daemons").glob("*")}


def cgroups(daemon_id: str) -> list[str]:
    return [folder for folder, _, _ in os.walk("/sys/fs/cgroup") if daemon_id in folder]


def mounts(pid: int, home: Path) -> list[str]:
    """Those of the process's mounts that involve this home."""
    lines = Path(f"/proc/{pid}/mountinfo").read_text().splitlines()
    return [line for line in lines if str(home) in line]


def scratch_entries(home: Path) -> int:
    """Files and folders that belong to the home's daemons."""
    return sum(len(folders + files) for _, folders, files in os.walk(home / "daemons"))

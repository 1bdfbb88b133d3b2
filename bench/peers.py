"""bubblewrap, crun, podman and runsc, each on the busybox root that sandlot gets."""

import json
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

from frame import milliseconds
from support import BUSYBOX, busybox_tar, unique
from support.environment import RUNSC

TRUE = "/bin/true"
SLEEP = ["/bin/sleep", "3600"]


def start(command: list[str], env: dict[str, str] | None = None) -> int:
    """Starts a command as cheaply as Python can: with no fork of the interpreter, and no pipes."""
    no_input = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
    return os.posix_spawnp(command[0], command, env or _ENV, file_actions=no_input)


def finish(pid: int) -> None:
    _, status = os.waitpid(pid, 0)
    assert status == 0, f"a measured command ended with {os.waitstatus_to_exitcode(status)}"


def timed(command: list[str], env: dict[str, str] | None = None) -> float:
    return milliseconds(lambda: finish(start(command, env)))


def quietly(*command: object) -> None:
    subprocess.run(
        [str(word) for word in command],
        check=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
    )


_ENV = dict(os.environ)


class Peers:
    """Most methods give a command to time. All state lies in `folder`."""

    def __init__(self, folder: Path, cleanup: ExitStack):
        self._folder, self._cleanup = folder / "peers", cleanup
        self.root = self._folder / "root"
        for name in ("proc", "dev", "sys"):
            (self.root / name).mkdir(parents=True)
        self._archive = self._folder / "busybox.tar"
        self._archive.write_bytes(busybox_tar())
        quietly("tar", "--extract", "--file", self._archive, "--directory", self.root)
        self._crun = ["crun", "--root", str(self._folder / "crun")]
        self.podman = ["podman", "--runtime=crun", "--cgroup-manager=cgroupfs"]
        self.podman += [f"--{name}={self._folder / 'podman' / name}" for name in _PODMAN_FOLDERS]
        self.podman += ["--events-backend=none"]
        cleanup.callback(self._unmount_podman_store)

    def bubblewrap_run(self) -> list[str]:
        mounts = ["--ro-bind", str(self.root), "/", "--proc", "/proc", "--dev", "/dev"]
        return ["bwrap", "--unshare-all", *mounts, TRUE]

    def crun_run(self) -> list[str]:
        return [*self._crun, "run", "--bundle", self._bundle([TRUE]), unique()]

    def crun_exec(self) -> list[str]:
        name = unique()
        quietly(*self._crun, "run", "--detach", "--bundle", self._bundle(SLEEP), name)
        self._cleanup.callback(quietly, *self._crun, "delete", "--force", name)
        return [*self._crun, "exec", name, TRUE]

    def crun_cycle(self) -> None:
        """Starts a container, runs a command in it, and removes it."""
        name = unique()
        finish(start([*self._crun, "run", "--detach", "--bundle", self._bundle(SLEEP), name]))
        finish(start([*self._crun, "exec", name, TRUE]))
        finish(start([*self._crun, "delete", "--force", name]))

    def runsc_run(self) -> list[str]:
        return [*self._runsc(), "run", "--bundle", self._runsc_bundle([TRUE]), unique()]

    def runsc_exec(self) -> list[str]:
        runsc, name = self._runsc(), unique()
        quietly(*runsc, "run", "--detach", "--bundle", self._runsc_bundle(SLEEP), name)
        self._cleanup.callback(quietly, *runsc, "delete", "--force", name)
        return [*runsc, "exec", name, TRUE]

    def _runsc(self) -> list[str]:
        """With the flags that sandlot gives it."""
        flags = ["--ignore-cgroups", "--overlay2=none", "--network=host"]
        return [str(RUNSC), f"--root={self._folder / 'runsc'}", *flags]

    def _runsc_bundle(self, command: list[str]) -> str:
        bundle = self._folder / f"runsc-{Path(command[0]).name}"
        bundle.mkdir(exist_ok=True)
        spec = {
            "ociVersion": "1.0.2",
            "root": {"path": str(self.root)},
            "process": {"args": command, "cwd": "/", "user": {"uid": 0, "gid": 0}},
            "linux": {"namespaces": [{"type": kind} for kind in ("pid", "mount", "ipc", "uts")]},
        }
        (bundle / "config.json").write_text(json.dumps(spec))
        return str(bundle)

    def podman_run(self) -> list[str]:
        return [*self._podman_start(), TRUE]

    def podman_exec(self) -> list[str]:
        name = unique()
        quietly(*self._podman_start("--detach", "--name", name), *SLEEP)
        self._cleanup.callback(quietly, *self.podman, "rm", "--force", "--time=0", name)
        return [*self.podman, "exec", name, TRUE]

    def _bundle(self, command: list[str]) -> str:
        """crun's default spec, with no terminal."""
        bundle = self._folder / Path(command[0]).name
        if not bundle.exists():
            bundle.mkdir()
            quietly("crun", "spec", "--bundle", bundle)
            spec = json.loads((bundle / "config.json").read_text())
            spec["root"]["path"] = str(self.root)
            spec["process"] |= {"args": command, "terminal": False}
            (bundle / "config.json").write_text(json.dumps(spec))
        return str(bundle)

    def _podman_start(self, *options: str) -> list[str]:
        quietly(*self.podman, "import", "--quiet", self._archive, BUSYBOX)
        # Its default limits can lie above what this machine lets it set.
        limits = ["--ulimit=nofile=1024", "--ulimit=nproc=1024"]
        common = ["--rm", "--network=none", "--pull=never", *limits]
        return [*self.podman, "run", *common, *options, f"localhost/{BUSYBOX}"]

    def _unmount_podman_store(self) -> None:
        store = self._folder / "podman/root/overlay"
        if f" {store} " in Path("/proc/self/mounts").read_text():
            quietly("umount", "--recursive", store)


_PODMAN_FOLDERS = ("root", "runroot", "tmpdir")

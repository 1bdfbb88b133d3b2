"""Runs the same script in a sandbox and under crun, on the same root, and compares the tests."""

import fcntl
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol
from xml.etree import ElementTree

from support import enclosure
from support.daemon import Daemon, unique
from support.environment import BUILD_DIR, REPO
from support.host import Host
from support.processes import Result, run, sh

ARCHIVE = BUILD_DIR / "comparison/root.tar"
JOBS = (REPO / "tests/programs/comparison/jobs.sh").read_text()
ENV = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "HOME": "/root", "LANG": "C.UTF-8"}
DOCKER_CAPABILITIES = """
    AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL MKNOD NET_BIND_SERVICE NET_RAW SETFCAP SETGID
    SETPCAP SETUID SYS_CHROOT
"""
ENCLOSED = "import sys; from support import enclosure; sys.exit(enclosure.run(sys.argv[1:]))"

# What passes only under crun, by the start of its row in docs/inside.md.
LISTED = {
    "No file can belong to an id above 65535": r"test\.test_posix\.PosixTester\.test_[fl]?chown$",
    "`mknod` makes no devices": r"pjdfstest .*(::|_)(block|char|device_files|device)\b",
}

Runner = Callable[[str], Result]
# Whether each test passed.
Outcomes = dict[str, bool]


class Comparison:
    """The root is unpacked and imported once, and kept between runs."""

    def __init__(self, cleanup: ExitStack):
        assert os.geteuid() == 0, "crun needs root here"
        assert ARCHIVE.exists(), f"{ARCHIVE} is missing: run `scripts/setup comparison`"
        host = cleanup.enter_context(Host(home=BUILD_DIR / "comparison-home", busybox=False))
        version = ARCHIVE.stat().st_mtime_ns
        self._folder, self._root = host.folder, ARCHIVE.with_name(f"root-{version}")
        self.image = f"comparison:{version}"
        with ARCHIVE.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not self._root.exists():
                steps = "rm -rf root-* new; mkdir new; tar -xf root.tar --numeric-owner -C new"
                steps += f"; mv new {self._root}"
                subprocess.run(["sh", "-ec", steps], cwd=ARCHIVE.parent, check=True)
            if self.image not in host.cli("image", "list").out:
                host.cli("image", "import", self.image, ARCHIVE)
        self.daemon: Daemon = host.serve("--fresh")

    def sandbox(self):
        import modal

        image = modal.Image.from_registry(self.image)
        return self.daemon.create(image=image, block_network=True, env=ENV, timeout=3600)

    def in_sandbox(self, script: str) -> Result:
        sandbox = self.sandbox()
        try:
            return sh(sandbox, script, check=False, workdir="/")
        finally:
            sandbox.terminate()

    def under_crun(self, script: str) -> Result:
        """As Docker would run it, less its seccomp filter, on an overlay that renames folders."""
        bundle = self._folder / unique("bundle")
        for name in ("upper/etc", "work", "rootfs"):
            (bundle / name).mkdir(parents=True)
        (bundle / "upper/etc/hosts").write_text("127.0.0.1 localhost modal\n::1 localhost\n")
        (bundle / "upper/etc/resolv.conf").write_text("")
        (bundle / "config.json").write_text(json.dumps(_spec(bundle, script)))
        options = f"lowerdir={self._root},upperdir=upper,workdir=work,redirect_dir=on,volatile"
        steps = f"mount -t overlay -o {options} overlay rootfs; crun --root state run {bundle.name}"
        command = ["unshare", "--mount", "sh", "-ec", steps]
        if enclosure.is_needed():
            command = [sys.executable, "-c", ENCLOSED, *command]
        env = self.daemon.env | {"PYTHONPATH": str(REPO / "tests")}
        return run(command, env=env, cwd=bundle, check=False)

    def differences(self, suite: "Suite") -> tuple[int, list[str]]:
        """How many tests pass under crun, and which of those fail here and are not listed."""
        with ThreadPoolExecutor() as threads:
            reference = threads.submit(suite.run, self.under_crun)
            ours = suite.run(self.in_sandbox)
            passing = [name for name, passed in reference.result().items() if passed]
        listed = re.compile("|".join(LISTED.values()))
        failing = [name for name in passing if not ours.get(name) and not listed.match(name)]
        if failing:
            # Some tests depend on timing, and the machine may be busy.
            again = suite.run(self.in_sandbox, only=failing)
            failing = [name for name in failing if not again.get(name)]
        print(f"{len(passing)} tests pass under crun, and {sum(ours.values())} here")
        return len(passing), failing


def _spec(bundle: Path, script: str) -> dict:
    subprocess.run(["crun", "spec", "--bundle", bundle], check=True)
    spec = json.loads((bundle / "config.json").read_text())
    capabilities = [f"CAP_{name}" for name in DOCKER_CAPABILITIES.split()]
    spec["root"]["readonly"], spec["hostname"] = False, "modal"
    spec["process"] |= {
        # The outer shell stays as PID 1, which reaps orphans and has no default signal actions.
        "args": ["sh", "-c", 'sh -c "$0"; exit', script],
        "env": [f"{name}={value}" for name, value in ENV.items()],
        "terminal": False,
        "noNewPrivileges": False,
        "rlimits": [],
        "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), capabilities),
    }
    return spec


class Suite(Protocol):
    def run(self, runner: Runner, only: list[str] | None = None) -> Outcomes: ...


class CPython:
    def __init__(self, *modules: str):
        self._modules = " ".join(f"test_{module}" for module in modules)

    def run(self, runner: Runner, only: list[str] | None = None) -> Outcomes:
        chosen = " ".join(f"-m {name.rpartition('.')[2]}" for name in only or [])
        tests = (
            f"python3 -m test -j4 -W --timeout 600 --junit-xml /out.xml {chosen} {self._modules}"
        )
        result = runner(f"{tests} >/log 2>&1; tail -n 200 /log >&2; cat /out.xml")
        print(result.err if only else "")
        bad = {"error", "failure", "skipped"}
        return {
            case.attrib["name"]: not bad & {child.tag for child in case}
            for case in ElementTree.fromstring(result.out).iter("testcase")
            if "name" in case.attrib
        }


class Pjdfstest:
    SETTINGS = """
        [features]
        posix_fallocate = {}
        rename_ctime = {}
        utime_now = {}
        utimensat = {}
        [settings]
        naptime = 0.02
        allow_remount = false
        expected_failures = []
    """

    def run(self, runner: Runner, only: list[str] | None = None) -> Outcomes:
        chosen = " ".join(name.split()[1] for name in only or [])
        tests = f"pjdfstest -c /settings.toml -p /srv -s /dev/shm {chosen}"
        result = runner(f"echo '{self.SETTINGS}' >/settings.toml; {tests} 2>&1")
        print(result.out if only else "")
        rows = re.findall(r"^(\S+) +(ok|FAILED|skipped)$", result.out, re.MULTILINE)
        return {f"pjdfstest {name}": verdict == "ok" for name, verdict in rows}


class Jobs:
    def __init__(self, *names: str):
        self._names = list(names)

    def run(self, runner: Runner, only: list[str] | None = None) -> Outcomes:
        results = {name: runner(f"set -- {name}\n{JOBS}") for name in only or self._names}
        for result in results.values():
            print(result.out + result.err if result.code else "", end="")
        return {name: result.code == 0 for name, result in results.items()}

"""A Debian guest under QEMU, with cgroup v2.

Emulation is slow, so only sandlot runs in the guest. The tests and the SDK stay outside, and reach
each daemon through a forwarded port. The guest itself can reach nothing.
"""

import base64
import json
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from support.busybox import BUSYBOX, busybox_tar
from support.daemon import Daemon, unique
from support.environment import BINARY, BUILD_DIR, base_env
from support.identity import Identity
from support.processes import Result, wait_until

MEMORY_MIB = 384

# Without `norandmaps`, each run of a program lies elsewhere and has to be translated again.
_KERNEL_OPTIONS = (
    "root=/dev/nvme0n1 rw quiet net.ifnames=0"
    " norandmaps mitigations=off no_timer_check init_on_alloc=0 cryptomgr.notests audit=0"
)

# Each line that arrives is a script in base64. The answer is its code, stdout and stderr.
_BOOT = """\
busybox ip link set lo up
busybox ip link set eth0 up
busybox ip addr add 10.0.2.15/24 dev eth0
ln -s /payload/sandlot /usr/bin/sandlot
exec 3<>$(ls /dev/vport*)
echo ready >&3
while read -r script <&3; do
    echo "$script" | base64 -d >/run/script
    sh /run/script </dev/null >/run/out 2>/run/err 3>&-
    echo "$?,$(base64 -w0 /run/out),$(base64 -w0 /run/err)" >&3
done
"""


@dataclass(frozen=True)
class Machine:
    """What differs between guests. `image` is a group of scripts/setup, and the folder it fills."""

    image: str
    binary: Path
    emulator: str
    emulator_options: str
    kernel_options: str
    memory_mib: int = MEMORY_MIB


X86_64 = Machine(
    image="guest",
    binary=BINARY,
    emulator="qemu-system-x86_64",
    emulator_options="-cpu Nehalem",
    kernel_options="console=ttyS0 systemd.unit=tests.service systemd.default_timeout_start_sec=600",
)


class Guest:
    """As a context manager, it is switched off at the end."""

    def __init__(self, machine: Machine = X86_64, files: dict[str, Path] | None = None):
        """`files` appear in the guest's /payload, by name."""
        self._machine, self._image = machine, BUILD_DIR / machine.image
        assert (self._image / "root.img").exists(), f"run `scripts/setup {machine.image}` first"
        with ExitStack() as cleanup:
            self._folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            self._pack_payload({"sandlot": machine.binary, **(files or {})})
            self._shell, self._monitor = (self._channel(cleanup) for _ in range(2))
            process = self._boot()
            cleanup.callback(process.wait)
            cleanup.callback(process.kill)
            self._answer()
            self._cleanup = cleanup.pop_all()

    def __enter__(self) -> "Guest":
        return self

    def __exit__(self, *_) -> None:
        self._cleanup.close()

    def _pack_payload(self, copies: dict[str, Path]) -> None:
        files = self._folder / "payload"
        files.mkdir(mode=0o755)
        for name, source in copies.items():
            shutil.copy(source, files / name)
        (files / "busybox.tar").write_bytes(busybox_tar())
        (files / "boot.sh").write_text(_BOOT)
        mkfs = shutil.which("mkfs.ext4", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
        disk = self._folder / "payload.img"
        command = [mkfs, "-q", "-O", "^has_journal", "-d", files, disk, "2G"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    def _channel(self, cleanup: ExitStack):
        """Our end as a file, and the socket that QEMU gets."""
        ours, theirs = map(cleanup.enter_context, socket.socketpair())
        ours.settimeout(600)
        return cleanup.enter_context(ours.makefile("rw")), theirs

    def _boot(self) -> subprocess.Popen:
        machine, image, root = self._machine, self._image, self._image / "qemu"
        libraries = [root / folder / "x86_64-linux-gnu" for folder in ("lib", "usr/lib")]
        shell, monitor = self._shell[1].fileno(), self._monitor[1].fileno()
        options = f"""
            -nodefaults -display none -no-reboot -accel tcg -smp 1 -m {machine.memory_mib}
            {machine.emulator_options}
            -L {root}/usr/share/qemu -L {root}/usr/share/seabios -kernel {image}/vmlinuz
            -serial file:{self._folder}/console
            -drive file={image}/root.img,format=raw,if=none,id=root,snapshot=on
            -drive file={self._folder}/payload.img,format=raw,if=none,id=payload,cache=unsafe
            -device nvme,serial=disks -device nvme-ns,drive=root -device nvme-ns,drive=payload
            -netdev user,id=net,restrict=on -device virtio-net,netdev=net,romfile=
            -chardev socket,id=shell,fd={shell} -chardev socket,id=monitor,fd={monitor}
            -device virtio-serial -device virtserialport,chardev=shell -mon monitor,mode=control
        """
        process = subprocess.Popen(
            [
                *("setpriv", "--pdeathsig=KILL", libraries[0] / "ld-linux-x86-64.so.2"),
                *("--library-path", ":".join(map(str, libraries))),
                *(root / "usr/bin" / machine.emulator, *options.split()),
                *("-append", f"{_KERNEL_OPTIONS} {machine.kernel_options}"),
            ],
            env=os.environ | {"QEMU_MODULE_DIR": str(libraries[1] / "qemu")},
            stdin=subprocess.DEVNULL,
            pass_fds=(shell, monitor),
        )
        self._shell[1].close()
        self._monitor[1].close()
        self._ask_qemu("qmp_capabilities")
        return process

    def _ask_qemu(self, command: str, **arguments):
        monitor = self._monitor[0]
        print(json.dumps({"execute": command, "arguments": arguments}), file=monitor, flush=True)
        replies = map(json.loads, monitor)
        return next(reply for reply in replies if reply.keys() & {"return", "error"})["return"]

    def _answer(self) -> str:
        try:
            line = self._shell[0].readline()
        except TimeoutError:
            line = ""
        assert line, f"the guest does not answer:\n{(self._folder / 'console').read_text()}"
        return line

    def forward_port(self) -> int:
        """A port of our loopback that leads to the same port of the guest."""
        while True:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            rule = {"command-line": f"hostfwd_add net tcp:127.0.0.1:{port}-:{port}"}
            if not self._ask_qemu("human-monitor-command", **rule):
                return port

    def sh(self, script: str, *, check: bool = True) -> Result:
        """Run a script as the guest's root."""
        print(base64.b64encode(script.encode()).decode(), file=self._shell[0], flush=True)
        code, *streams = self._answer().split(",")
        out, err = (base64.b64decode(stream).decode(errors="replace") for stream in streams)
        assert code == "0" or not check, f"{script!r} exited with {code}\n{out}{err}"
        return Result(int(code), out, err)


class GuestHost:
    """Like `Host`: an account in the guest, named for its identity mode, and its home.

    Root and the subordinate user start sandlot from a login session, whose cgroup also holds their
    shell, so it has to ask systemd. The third user is handed a subtree for --cgroup-parent.
    """

    def __init__(self, guest: Guest, identity: Identity):
        self.guest, self.identity = guest, identity
        self.folder = Path("/payload") / identity
        self.home = self.folder / "home"
        self.daemons: list[GuestDaemon] = []
        guest.sh(f"install -d -o {identity} {self.folder}")
        if identity == Identity.SUBORDINATE:
            # Keeps the user's systemd between sessions, as it is slow to start.
            guest.sh(f"loginctl enable-linger {identity}")
        self.cli("image", "import", BUSYBOX, "/payload/busybox.tar")

    def script(self, *arguments: object, without_cgroup: bool = False) -> str:
        """A script for the guest's root that runs `sandlot ARGUMENTS` as this account."""
        variables = f"SANDLOT_HOME={self.home} SANDLOT_PULL=never"
        command = f"env {variables} sandlot {shlex.join(map(str, arguments))}"
        switch = f"setpriv --reuid {self.identity} --regid {self.identity} --clear-groups"
        if without_cgroup:
            return f"{switch} {command}"
        if self.identity != Identity.SINGLE:
            return f"runuser --login {self.identity} -c {shlex.quote(f'{command}; exit $?')}"
        delegate = f"""
            export SANDLOT_CGROUP_PARENT=/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)
            cd $SANDLOT_CGROUP_PARENT; mkdir shell; echo $$ >shell/cgroup.procs
            chown -R {self.identity} .; cd /; {switch} {command}
        """
        return f"systemd-run --quiet --scope -p Delegate=yes sh -ec {shlex.quote(delegate)}"

    def cli(self, *arguments: object, check: bool = True) -> Result:
        return self.guest.sh(self.script(*arguments), check=check)

    def serve(self, *options: object, **how) -> "GuestDaemon":
        self.daemons.append(GuestDaemon(self, options, **how))
        return self.daemons[-1].use()


class GuestDaemon(Daemon):
    """A daemon in the guest. `run` runs its command there."""

    def __init__(self, host: GuestHost, options, **how):
        self.host, self.home, self.identity = host, host.home, host.identity
        self._app, self._sandboxes = None, []
        self._guest, self._log = host.guest, f"/run/{unique('daemon')}.log"
        self.port = self._guest.forward_port()
        self.url = f"http://127.0.0.1:{self.port}"
        serve = host.script("serve", "--listen", f"0.0.0.0:{self.port}", *options, **how)
        self._guest.sh(
            f"setsid sh -c {shlex.quote(serve + '; echo exited $?')} >{self._log} 2>&1 &"
        )

        log = wait_until(lambda: self._log_with("serving on", "exited"), "the daemon", timeout=300)
        assert "exited" not in log, log
        record = self._guest.sh(f"grep -l ':{self.port}\"' {self.home}/serve/* | xargs cat").out
        # The others name files in the guest.
        variables = json.loads(record)["variables"].items()
        self.variables = {name: value for name, value in variables if name.startswith("MODAL_")}
        self.env = base_env() | self.variables
        own = f"grep -lsa '^sandlot.*:{self.port}' /proc/[0-9]*/cmdline | cut -d/ -f3"
        self.pid = int(self._guest.sh(own).out)

    def _log_with(self, *words: str) -> str | None:
        log = self._guest.sh(f"sleep 0.3; cat {self._log}").out
        return log if any(word in log for word in words) else None

    def log(self) -> str:
        return self._guest.sh(f"cat {self._log}").out

    def run(self, *command: object, check: bool = True) -> Result:
        return self._guest.sh(shlex.join(map(str, command)), check=check)

    def stop(self) -> None:
        self._guest.sh(f"kill {self.pid}")
        log = wait_until(lambda: self._log_with("exited"), "the daemon to stop")
        assert log.endswith("exited 0\n") and "panicked at" not in log, log

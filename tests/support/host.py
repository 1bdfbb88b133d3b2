"""A home and an identity to run the sandlot binary with."""

import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from support.busybox import BUSYBOX, busybox_tar
from support.daemon import Daemon, unique
from support.environment import BINARY, RUNSC, base_env
from support.identity import BorrowedAccount, Identity, own_identity
from support.processes import Result, run
from support.warm import warm_python


class Host:
    """As a context manager, it stops its daemons and removes all that it made.

    `folder` is for the test's files. Unlike pytest's tmp_path, every identity can use it.
    `wrap` goes before each sandlot command, while still privileged: `nsenter …`, for example.
    """

    # Set by `pytest --gvisor`.
    always_gvisor = False

    def __init__(
        self,
        identity: Identity | str | None = None,
        *,
        home: Path | None = None,
        busybox: bool = True,
        wrap: Sequence[str] = (),
        env: dict[str, str] | None = None,
    ):
        assert BINARY.exists(), f"{BINARY} is missing: run `cargo build`, or set SANDLOT_BIN"
        self.identity = Identity(identity or own_identity())
        self.folder = Path(tempfile.mkdtemp(prefix="sandlot-test-"))
        self.folder.chmod(0o755)
        self.home = home or self.folder / "home"
        self.env = base_env() | {"SANDLOT_HOME": str(self.home)}
        self._launcher = [*wrap, str(BINARY)]
        self._is_wrapped = bool(wrap)

        with ExitStack() as cleanup:
            cleanup.callback(remove_tree, self.folder)
            if self.identity != own_identity():
                account = BorrowedAccount(self.identity, self.folder)
                cleanup.callback(account.close)
                self.env |= account.env
                # The checkout may lie in a folder that only root can enter.
                binary = _link_or_copy(BINARY, self.folder / "sandlot")
                self._launcher = [*wrap, *account.prefix, str(binary)]
            if self.always_gvisor:
                self.use_gvisor()
            self.env |= env or {}
            if busybox:
                self.cli("image", "import", BUSYBOX, self.write("busybox.tar", busybox_tar()))
            self._cleanup = cleanup.pop_all()

    def __enter__(self) -> "Host":
        return self

    def __exit__(self, *_) -> None:
        self._cleanup.close()

    def use_gvisor(self) -> "Host":
        """Have its daemons run sandboxes under gVisor."""
        assert RUNSC.exists(), f"{RUNSC} is missing: run `scripts/setup runtimes`"
        runsc = self.folder / "runsc"
        if not runsc.exists():
            _link_or_copy(RUNSC, runsc)
        self.env |= {"SANDLOT_RUNTIME": "gvisor", "SANDLOT_RUNSC": str(runsc)}
        return self

    def write(self, name: str, contents: str | bytes) -> Path:
        """Put a file in `folder`. Text is dedented."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        is_text = isinstance(contents, str)
        path.write_bytes(textwrap.dedent(contents).encode() if is_text else contents)
        return path

    def command(self, *arguments: object) -> list[str]:
        """The argv of `sandlot ARGUMENTS`, to run with `env`. Its pid becomes sandlot's."""
        return [*self._launcher, *map(str, arguments)]

    def cli(self, *arguments: object, env: dict[str, str] | None = None, **options) -> Result:
        """Run `sandlot ARGUMENTS`. The options are those of `support.run`."""
        options.setdefault("cwd", self.folder)
        return run(self.command(*arguments), env=self.env | (env or {}), **options)

    def run_python(self, source: str, *run_options: object, **options) -> Result:
        """`sandlot run RUN_OPTIONS -- python SCRIPT`.

        A borrowed identity may be unable to read the interpreter: use `Daemon.python` there.
        """
        script = self.write(f"{unique('script').replace('-', '_')}.py", source)
        python = [sys.executable] if self._is_wrapped else warm_python()
        return self.cli("run", *run_options, "--", *python, script, **options)

    def serve(self, *options: object, env: dict[str, str] | None = None, port: int = 0) -> Daemon:
        """Start `sandlot serve OPTIONS`, and point this process's SDK at it."""
        daemon = Daemon(self, options, self.env | (env or {}), port)
        self._cleanup.callback(daemon.stop)
        return daemon.use()


def _link_or_copy(source: Path, target: Path) -> Path:
    try:
        target.hardlink_to(source)
    except OSError:  # They lie on different filesystems.
        shutil.copy(source, target)
    return target


def remove_tree(folder: Path) -> None:
    # A user reaches the files of subordinate ids, and folders without permissions, only as the
    # root of a user namespace.
    as_root = {
        Identity.ROOT: [],
        Identity.SUBORDINATE: ["unshare", "--map-auto", "--map-root-user"],
        Identity.SINGLE: ["unshare", "--map-root-user"],
    }[own_identity()]
    subprocess.run([*as_root, "rm", "-rf", "--one-file-system", os.fspath(folder)], check=True)

"""A running `sandlot serve`, and the SDK pointed at it."""

import contextlib
import json
import os
import re
import secrets
import signal
import subprocess
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from support import usage
from support.busybox import BUSYBOX
from support.environment import base_env, point_sdk_at
from support.processes import Result, run, wait_until
from support.warm import warm_python

if TYPE_CHECKING:
    from support.host import Host


def unique(prefix: str = "test") -> str:
    """A name that no other test uses."""
    return f"{prefix}-{secrets.token_hex(6)}"


class Daemon:
    """Made by `Host.serve`. `variables` are those of `sandlot env`."""

    def __init__(self, host: "Host", options: Sequence[object], env: dict[str, str], port: int):
        self.host = host
        self.home = host.home
        self.identity = host.identity
        self._app = None
        self._sandboxes = []
        self._log = host.folder / f"{unique('daemon')}.log"

        command = host.command("serve", "--listen", f"127.0.0.1:{port}", *options)
        # It should not outlive a killed test run. The kernel ties that to the starting thread.
        if threading.current_thread() is threading.main_thread():
            binary = len(host.command()) - 1
            command[binary:binary] = ["setpriv", "--pdeathsig=TERM"]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                command, env=env, cwd=host.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self.pid = self.process.pid
        self.url = wait_until(self._announced_url, "the daemon to start")
        self.port = int(self.url.rsplit(":", 1)[1])
        self.variables = self._recorded_variables()
        self.env = base_env() | self.variables

    def _announced_url(self) -> str | None:
        assert self.process.poll() is None, f"the daemon did not start:\n{self.log()}"
        announcement = re.search(r"serving on (http://[\d.]+:\d+)\s", self.log())
        return announcement and announcement[1]

    def _recorded_variables(self) -> dict[str, str]:
        # `sandlot env` gives the newest daemon of a home, which may be another test's.
        for path in (self.home / "serve").glob("*.json"):
            with contextlib.suppress(FileNotFoundError):
                variables = json.loads(path.read_text())["variables"]
                if variables["MODAL_SERVER_URL"] == self.url:
                    return variables
        raise AssertionError(f"{self.home} has no record of the daemon at {self.url}")

    def log(self) -> str:
        """All that the daemon has written so far."""
        return self._log.read_text(errors="replace")

    def use(self) -> "Daemon":
        """Point this process's SDK, and its environment, at this daemon."""
        point_sdk_at(self.variables)
        return self

    def app(self):
        """An app of the current test's own."""
        import modal

        self.use()
        self._app = self._app or modal.App.lookup(unique(), create_if_missing=True)
        return self._app

    def create(self, *command: str, using=None, **options):
        """`Sandbox.create`, by default in `app()` on busybox. It ends with the test.

        The handle is kept until then, as its streams and `filesystem` refer to it only weakly.
        """
        import modal

        self.use()
        defaults = {"app": self.app(), "image": modal.Image.from_registry(BUSYBOX)}
        sandbox = (using or modal.Sandbox.create)(*command, **(defaults | options))
        self._sandboxes.append(sandbox)
        return sandbox

    def cli(self, *arguments: object, **options) -> Result:
        """Run `sandlot ARGUMENTS` with this daemon's variables."""
        return self.host.cli(*arguments, env=self.variables, **options)

    def run(self, *command: object, env: dict[str, str] | None = None, **options) -> Result:
        """Run any command with this daemon's variables, as the user who runs the tests."""
        options.setdefault("cwd", self.host.folder)
        return run(command, env=self.env | (env or {}), **options)

    def python(self, source: str, **options) -> Result:
        """Run a script against this daemon, in a process of its own."""
        script = self.host.write(f"{unique('script').replace('-', '_')}.py", source)
        return self.run(*warm_python(), script, **options)

    def modal(self, *arguments: object, **options) -> Result:
        """Run the `modal` command against this daemon."""
        return self.run(*warm_python(), "-m", "modal", *arguments, **options)

    def advance(self, duration: str) -> None:
        """Move the daemon's clock forward. Deadlines that it passes have fired on return."""
        self.cli("clock", "advance", duration)

    def explain(self, sandbox) -> dict:
        """What `sandlot explain --json` says of a sandbox, given as a handle or an id."""
        sandbox_id = getattr(sandbox, "object_id", sandbox)
        return json.loads(self.cli("explain", sandbox_id, "--json").out)

    def peak_memory(self) -> int:
        """The most bytes that the daemon has had in memory at once."""
        return usage.status(self.pid, "VmHWM") * 1024

    def end_test(self) -> None:
        """Terminate what `create` made, so that a shared daemon does not fill up."""
        import modal

        self.use()
        sandboxes, self._sandboxes, self._app = self._sandboxes, [], None
        for sandbox in sandboxes:
            # The test may have detached its handle.
            modal.Sandbox.from_id(sandbox.object_id).terminate()

    def kill(self) -> None:
        """SIGKILL, as a crash would."""
        self.process.kill()
        self.process.wait()

    def stop(self) -> None:
        """Stop it in good order. A daemon that hangs, fails or has panicked fails the test."""
        if os.environ.get("MODAL_SERVER_URL") == self.url:
            point_sdk_at({})
        self.process.terminate()
        try:
            code = self.process.wait(timeout=90)
        finally:
            self.kill()
        assert code in (0, -signal.SIGKILL), f"the daemon exited with {code}:\n{self.log()}"
        assert "panicked at" not in self.log(), self.log()


@contextlib.contextmanager
def lent(daemon: Daemon):
    """A shared daemon for the length of one test. pytest shows what it logged, on a failure."""
    logged_before = len(daemon.log())
    try:
        yield daemon.use()
        daemon.end_test()
    finally:
        print(daemon.log()[logged_before:], end="")

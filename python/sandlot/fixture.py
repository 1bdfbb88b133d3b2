"""What a test can do with the daemon."""

import tempfile
from typing import Protocol, Unpack

from sandlot.daemon import Daemon
from sandlot.records import Record
from sandlot.rules import Duration, Reason, Rule, duration_text, to_toml
from sandlot.tenure import Tenure


class _Handle(Protocol):
    @property
    def object_id(self) -> str: ...


def _id(sandbox: _Handle | str) -> str:
    return sandbox if isinstance(sandbox, str) else sandbox.object_id


class Sandlot:
    """The `sandlot` fixture. A sandbox is given as a `modal.Sandbox`, or by its id."""

    def __init__(self, daemon: Daemon, tenure: Tenure) -> None:
        self._daemon = daemon
        self._tenure = tenure
        self._has_mocks = False

    @property
    def gateway_url(self) -> str:
        """The base URL of the HTTP gateway."""
        return self._daemon.env["SANDLOT_GATEWAY_URL"]

    def fault(self, *, seed: int = 0, **rule: Unpack[Rule]) -> None:
        """Add a rule, with the keys of a `[[rule]]` table, until the end of this test."""
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".toml") as file:
            file.write(to_toml(rule, seed))
            file.flush()
            self._daemon.command("fault", "load", file.name)

    def clear_faults(self) -> None:
        """Remove the rules that this test has added."""
        self._daemon.reset_faults()

    def mock(self, name: str, port: int) -> None:
        """Answer for a host name from this port of 127.0.0.1, until the end of this test.

        Call it before creating the sandbox, which is given the certificate to trust as it starts.
        """
        self._daemon.command("mock", "add", "--", f"{name}={port}")
        self._has_mocks = True

    def clear_mocks(self) -> None:
        """Remove the mocks that this test has added."""
        if self._has_mocks:
            self._daemon.command("mock", "clear")
            self._has_mocks = False

    def advance(self, duration: Duration) -> None:
        """Move the daemon's deadlines forward. Those that pass have fired on return."""
        self._daemon.command("clock", "advance", "--", duration_text(duration))

    def kill(self, sandbox: _Handle | str, reason: Reason = "preempted") -> None:
        """End a sandbox as Modal would for this reason. It has ended on return."""
        self._daemon.command("kill", _id(sandbox), "--reason", reason)

    def keep(self, sandbox: _Handle | str) -> None:
        """Let a sandbox outlive this test."""
        self._tenure.kept.add(_id(sandbox))

    def record(self, sandbox: _Handle | str) -> Record:
        """What a sandbox has done so far, and why it ended."""
        record: Record = self._daemon.query("explain", _id(sandbox))
        return record

    def records(self) -> list[Record]:
        """The record of each sandbox that this test has created, oldest first."""
        return [self.record(sandbox_id) for sandbox_id in self._tenure.created()]

    def explain(self, sandbox: _Handle | str) -> str:
        """The same as `record`, for people."""
        return self._daemon.command("explain", _id(sandbox))

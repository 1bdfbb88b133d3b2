"""Which sandboxes belong to a test. One test runs at a time, so their times of creation tell."""

import contextlib
from collections.abc import Iterator
from time import clock_gettime
from typing import TypedDict

from sandlot.daemon import Daemon, SandlotError

_CLOCK_REALTIME = 0


class _Listed(TypedDict):
    id: str
    created_at: float
    function_id: str | None
    role: str


def _now() -> float:
    # Libraries that freeze time replace `time.time`, and the daemon's clock goes on.
    return clock_gettime(_CLOCK_REALTIME)


class Tenure:
    """The time of one test, from its set-up to its teardown."""

    def __init__(self, daemon: Daemon, inherited: set[str]) -> None:
        self._daemon = daemon
        self._inherited = inherited
        self._start = _now()
        self._shared: list[tuple[float, float]] = []
        self.kept: set[str] = set()
        self.log_start = daemon.log_size()

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        """What is created meanwhile belongs to a fixture that other tests use too."""
        start = _now()
        try:
            yield
        finally:
            self._shared.append((start, _now()))

    def created(self) -> list[str]:
        return [sandbox["id"] for sandbox in self._list("--all") if self._owns(sandbox)]

    def involved(self) -> list[str]:
        """Those that it may have used: all that ran at some time in it, oldest first."""
        return [
            sandbox["id"]
            for sandbox in self._list("--all")
            if sandbox["created_at"] >= self._start or sandbox["id"] in self._inherited
        ]

    def end_leftovers(self) -> set[str]:
        """Gives the sandboxes that the next test inherits."""
        survivors = set()
        for sandbox in self._list():
            # A function's container is its app's, and may serve the next test too.
            if sandbox["id"] in self.kept or sandbox["function_id"] or not self._owns(sandbox):
                survivors.add(sandbox["id"])
                continue
            # It may have ended by itself since it was listed.
            with contextlib.suppress(SandlotError):
                self._daemon.command("kill", sandbox["id"], "--reason", "app_stopped")
        return survivors

    def _owns(self, sandbox: _Listed) -> bool:
        at = sandbox["created_at"]
        return at >= self._start and not any(start <= at <= end for start, end in self._shared)

    def _list(self, *options: str) -> list[_Listed]:
        listed: list[_Listed] = self._daemon.query("ps", *options)
        listed = [sandbox for sandbox in listed if sandbox["role"] != "build_step"]
        return sorted(listed, key=lambda sandbox: sandbox["created_at"])

"""The shape of what `sandlot explain --json` prints."""

from typing import TypedDict

from sandlot.rules import Reason


class Exec(TypedDict):
    argv: list[str]
    exit_code: int | None
    waited: bool
    stdout_read: bool
    stderr_read: bool


class Connection(TypedDict):
    host: str
    port: int
    allowed: bool


class Record(TypedDict):
    id: str
    app: str
    name: str | None
    tags: dict[str, str]
    timeout_s: float | None
    block_network: bool
    termination_reason: Reason | None
    exit_code: int | None
    injected: bool
    failed: bool
    runtime: str
    peak_memory_bytes: int
    cpu_seconds: float
    execs: list[Exec]
    connections: list[Connection]

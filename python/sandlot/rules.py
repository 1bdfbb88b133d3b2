"""Fault rules as Python values. The daemon checks them, so they are only put into TOML here."""

import json
from collections.abc import Mapping
from datetime import timedelta
from typing import Literal, TypedDict

Reason = Literal[
    "exited",
    "failed",
    "start_failed",
    "user_terminated",
    "preempted",
    "memory_contention",
    "memory_thrashing",
    "memory_limit",
    "timeout",
    "idle_timeout",
    "platform_error",
    "security_policy",
    "spend_limit",
    "app_stopped",
    "scheduling_timeout",
]
Call = Literal[
    "create",
    "exec",
    "wait",
    "terminate",
    "filesystem",
    "image_build",
    "snapshot",
    "volume",
    "dict",
    "queue",
]
# Text such as "90s", a number of seconds, or a timedelta.
Duration = str | float | timedelta

_DURATION_KEYS = {"after", "delay_start", "delay_terminate", "delay_connection", "timeout"}


class Match(TypedDict, total=False):
    app: str
    name: str
    tags: Mapping[str, str]
    sandbox: int


class Limits(TypedDict, total=False):
    memory: str
    cpu: float
    timeout: Duration


class Rule(TypedDict, total=False):
    match: Match
    terminate: Reason
    after: Duration
    at_exec: int
    on_command: str
    at_exit: bool
    limits: Limits
    call: Call
    error: str
    nth: int
    times: int
    probability: float
    delay_start: Duration
    delay_terminate: Duration
    drop_stream_after: str
    host: str
    refuse_connection: bool
    delay_connection: Duration
    cut_connection_after: str


def duration_text(duration: Duration) -> str:
    if isinstance(duration, str):
        return duration
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    return f"{round(seconds * 1000)}ms"


def to_toml(rule: Rule, seed: int) -> str:
    return f"seed = {_value(seed)}\nrule = [{_value(rule)}]\n"


def _value(value: object, key: str = "") -> str:
    if isinstance(value, Mapping):
        pairs = (f"{_value(name)} = {_value(item, name)}" for name, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if key in _DURATION_KEYS and isinstance(value, int | float | timedelta):
        value = duration_text(value)
    if not isinstance(value, str | int | float):
        raise TypeError(f"{key} of a fault rule cannot be {value!r}: give text or a number")
    # JSON's scalars are TOML's, except for surrogate pairs and a bare DEL.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")

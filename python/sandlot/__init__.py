"""Real local sandboxes for unmodified Modal SDKs. This package is the pytest plugin."""

from sandlot.daemon import SandlotError
from sandlot.fixture import Sandlot
from sandlot.records import Connection, Exec, Record
from sandlot.rules import Limits, Match, Reason, Rule

__all__ = [
    "Connection",
    "Exec",
    "Limits",
    "Match",
    "Reason",
    "Record",
    "Rule",
    "Sandlot",
    "SandlotError",
]

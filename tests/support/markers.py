"""Markers that tie a test to SDK versions, and to its lines in docs/compatibility.md."""

import os
from importlib.metadata import version

import pytest

EVIDENCE = {
    "tested": "Modal asserts it in its own tests against the live service",
    "sdk": "the SDK's source enforces or shows it",
    "docs": "Modal's documentation says so",
    "reported": "a user of Modal reported it in public",
    "unknown": "no source says what Modal does, so the behaviour is our choice",
}


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in text.split("."))


SDK_VERSION = _numbers(version("modal"))
# The family of RPCs that this SDK creates sandboxes with.
BACKEND = "v2" if SDK_VERSION >= (1, 6) and os.environ.get("MODAL_SANDBOX_V2") != "0" else "v1"


def covers(*calls: str, evidence: str):
    """The test shows these calls working. `evidence` is one label or several, as "sdk docs"."""
    assert evidence and set(evidence.split()) <= set(EVIDENCE), f"bad evidence: {evidence!r}"
    return pytest.mark.covers(*calls, evidence=evidence)


def refuses(*calls: str):
    """The test shows these calls, or options such as "Sandbox.create(gpu=)", refused by name."""
    return pytest.mark.refuses(*calls)


def warns(*options: str):
    """The test shows these options, which mean nothing locally, accepted with a warning."""
    return pytest.mark.warns(*options)


def sdk(*, since: str = "0", before: str = "999", backend: str | None = None):
    """The test applies only to these versions of the Python SDK, and this backend."""
    return pytest.mark.sdk(since=since, before=before, backend=backend)


def applies(item: pytest.Item) -> bool:
    return all(
        _numbers(mark.kwargs["since"]) <= SDK_VERSION < _numbers(mark.kwargs["before"])
        and mark.kwargs["backend"] in (None, BACKEND)
        for mark in item.iter_markers("sdk")
    )


def differs(difference: str):
    """Skips a test under `--strict`, since it shows this row of crates/parity/differences.toml."""
    return pytest.mark.skipif(os.environ.get("SANDLOT_STRICT") == "1", reason=difference)

"""The tests that do not hold under `pytest --gvisor`. docs/runtimes.md lists the differences."""

import pytest

EXCEPTIONS = {}


def mark_exceptions(items: list[pytest.Item]) -> None:
    """Each must still fail, so that the list cannot go stale."""
    for item in items:
        if reason := EXCEPTIONS.get(item.originalname):
            item.add_marker(pytest.mark.xfail(reason=reason, strict=True))

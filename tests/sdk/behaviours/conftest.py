"""Every test in this folder runs twice: on the blocking interface, and on `.aio`."""

import asyncio
from functools import partial

import modal
import pytest

from support.aio import ThroughAio


@pytest.fixture(params=["sync", pytest.param("aio", marks=pytest.mark.slow)])
def api(request, daemon):
    """The `modal` module, on the interface under test."""
    if request.param == "sync":
        yield modal
    else:
        with asyncio.Runner() as runner:
            yield ThroughAio(modal, runner)


@pytest.fixture
def create(api, daemon):
    return partial(daemon.create, using=api.Sandbox.create)


@pytest.fixture
def sb(create):
    return create()

import pytest

from support.gateway import Gateway


@pytest.fixture
def gateway(daemon):
    with Gateway(daemon) as gateway:
        yield gateway


@pytest.fixture
def box(gateway) -> str:
    """The id of a busybox sandbox."""
    return gateway.create()

import pytest

from support.volumes import new_volume


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def any_volume(request, daemon):
    """An empty volume of each version. The two differ only in the calls that the SDK makes."""
    return new_volume(request.param)


@pytest.fixture
def volume(daemon):
    return new_volume(2)

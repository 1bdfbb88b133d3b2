"""These tests' daemons run in a `World`, from which nothing leads to the real network."""

import pytest

from support import Daemon, available_identities
from support.daemon import lent
from support.mocks import OPEN_HOST_PORT, Mocks
from support.site import SITE_ADDRESS, SITE_NAME, Site
from support.world import World


@pytest.fixture(scope="session")
def shared_mocks():
    with World() as world:
        yield Mocks(world)


@pytest.fixture
def mocks(shared_mocks) -> Mocks:
    shared_mocks.reset()
    return shared_mocks


@pytest.fixture
def world(mocks) -> World:
    return mocks.world


@pytest.fixture(scope="session")
def world_daemons(shared_mocks):
    """Gives the world's daemon for an identity, starting it on first use."""
    world, daemons = shared_mocks.world, {}

    def get(identity) -> Daemon:
        if identity not in daemons:
            host = world.enter_context(world.new_host(identity))
            daemons[identity] = world.serve(host, "--allow-host", OPEN_HOST_PORT)
        return daemons[identity]

    return get


@pytest.fixture(params=sorted({available_identities()[0], available_identities()[-1]}), ids=str)
def identity(request):
    """Root, and one ordinary user: the network does not depend on how many ids are mapped."""
    return request.param


@pytest.fixture
def daemon(world_daemons, mocks, identity):
    with lent(world_daemons(identity)) as daemon:
        yield daemon


@pytest.fixture
def host(world, identity):
    """A home of this test's own, for a daemon with other options: see `World.serve`."""
    with world.new_host(identity) as host:
        yield host


@pytest.fixture(scope="session")
def shared_site(shared_mocks):
    site = Site()
    site.publish(shared_mocks.world)
    return site


@pytest.fixture
def site(shared_site, mocks) -> Site:
    shared_site.reset()
    for name in (SITE_NAME, f"api.{SITE_NAME}", f"plain.{SITE_NAME}"):
        mocks.answers[name] = [SITE_ADDRESS]
    return shared_site


@pytest.fixture
def site_host(world, site):
    """A home of this test's own, on a host that trusts the site's certificate."""
    with world.new_host() as host:
        host.env["SSL_CERT_FILE"] = str(site.certificate)
        yield host

import pytest

from support import Host
from support.daemon import lent


@pytest.fixture(scope="module")
def own_daemon():
    with Host() as host:
        yield host.serve()


@pytest.fixture
def daemon(own_daemon):
    """Rules and moves of the clock reach all of a daemon, so these tests do not share theirs."""
    with lent(own_daemon) as daemon:
        yield daemon
        daemon.cli("fault", "clear")


@pytest.fixture
def load(daemon):
    """Loads rules, each given as its lines."""

    def load(*rules: str) -> None:
        daemon.cli("fault", "load", "-", input="".join(f"[[rule]]\n{rule}\n" for rule in rules))

    return load

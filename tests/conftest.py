"""Fixtures for the end-to-end tests, which drive the real binary through the real SDKs.

Importing `support` cuts this process off from every server. A daemon fixture then points it at one.
"""

import fcntl
import os
import signal
from contextlib import ExitStack

import pytest

from support import BUILD_DIR, Daemon, Host, Identity, available_identities, gvisor
from support.comparison import Comparison
from support.daemon import lent
from support.functions import running
from support.markers import applies


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)
    if config.option.gvisor:
        gvisor.mark_exceptions(items)


def pytest_configure(config):
    Host.always_gvisor = config.option.gvisor
    # A shell's background job ignores SIGINT, and so would every daemon that a test interrupts.
    signal.signal(signal.SIGINT, signal.default_int_handler)


# The identity modes in which a test has passed.
_covered: set[str] = set()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    # A report is all that an xdist worker sends back.
    report.identity = str(getattr(item, "funcargs", {}).get("identity", ""))
    return report


def pytest_runtest_logreport(report):
    if report.when == "call" and report.passed:
        _covered.add(report.identity)


def pytest_addoption(parser):
    help = "fail unless tests passed in each identity mode"
    parser.addoption("--every-identity", action="store_true", help=help)
    parser.addoption("--gvisor", action="store_true", help="run every sandbox under gVisor")
    help = "the identity mode of the daemon that most tests share"
    parser.addoption("--identity", type=Identity, default=available_identities()[0], help=help)


def pytest_sessionfinish(session):
    is_worker = "PYTEST_XDIST_WORKER" in os.environ
    if session.config.option.every_identity and not is_worker and not _covered >= set(Identity):
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    covered = _covered if config.option.every_identity else available_identities()
    if missing := [mode for mode in Identity if mode not in covered]:
        modes = ", ".join(missing)
        terminalreporter.write_line(f"Identity modes not covered (root covers all): {modes}")


@pytest.fixture
def new_host():
    """Makes a `Host` that lasts for this test. It takes the same arguments."""
    with ExitStack() as hosts:
        yield lambda *arguments, **options: hosts.enter_context(Host(*arguments, **options))


@pytest.fixture
def host(new_host) -> Host:
    """A home of this test's own, which holds the busybox image."""
    return new_host()


@pytest.fixture(scope="session")
def shared_daemons():
    """Gives the session's daemon for an identity, starting it on first use."""
    daemons: dict[Identity, Daemon] = {}
    with ExitStack() as hosts:

        def get(identity: Identity) -> Daemon:
            if identity not in daemons:
                daemons[identity] = hosts.enter_context(Host(identity)).serve()
            return daemons[identity]

        yield get


@pytest.fixture
def daemon(shared_daemons, pytestconfig):
    """The daemon that most tests share: default options, and the busybox image."""
    with lent(shared_daemons(pytestconfig.option.identity)) as daemon:
        yield daemon


@pytest.fixture
def sb(daemon):
    """A busybox sandbox with no command."""
    return daemon.create()


@pytest.fixture(params=available_identities(), ids=str)
def identity(request) -> Identity:
    """Repeats a test in each identity mode."""
    return request.param


@pytest.fixture
def identity_daemon(shared_daemons, identity):
    """Like `daemon`, once in each identity mode."""
    with lent(shared_daemons(identity)) as daemon:
        yield daemon


@pytest.fixture(scope="session")
def python_host():
    """A home that is kept between runs, and holds busybox and the SDK's default image.

    Other tests use it at the same time, so give its daemons `--fresh`.
    """
    BUILD_DIR.mkdir(exist_ok=True)
    with Host(home=BUILD_DIR / "home") as host:
        with (BUILD_DIR / "home.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            build = """
                import modal
                app = modal.App.lookup("warm-up", create_if_missing=True)
                modal.Sandbox.create("true", app=app).wait()
            """
            host.run_python(build, "--fresh", timeout=1800)
        yield host


@pytest.fixture(scope="session")
def shared_python_daemon(python_host):
    return python_host.serve("--fresh")


@pytest.fixture
def python_daemon(shared_python_daemon):
    """A shared daemon on which `Image.debian_slim()` is already built."""
    with lent(shared_python_daemon) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def comparison():
    """A daemon and crun, with the same Debian root."""
    with ExitStack() as cleanup:
        yield Comparison(cleanup)


@pytest.fixture(scope="module")
def running_samples(shared_python_daemon):
    with running(shared_python_daemon, "sample_functions") as module:
        yield module


@pytest.fixture
def samples(running_samples, python_daemon):
    """tests/programs/sample_functions.py, running on `python_daemon`. Containers stay warm."""
    return running_samples

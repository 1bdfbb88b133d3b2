"""The pytest plugin. Without `--sandlot` or its ini setting it only adds those, and two names."""

import os
import shlex
import sys
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from sandlot import sweep
from sandlot.daemon import Daemon, SandlotError, SweepDaemon
from sandlot.fixture import Sandlot
from sandlot.tenure import Tenure

_SESSION = "sandlot-session"
_MOST_EXPLAINED = 10
_ADVICE = "run pytest with --sandlot, or put `sandlot = true` in its configuration"


def pytest_addoption(parser: pytest.Parser) -> None:
    meaning = "point every Modal call at a private, fresh sandlot daemon"
    options = "options of `sandlot run` for that daemon"
    group = parser.getgroup("sandlot")
    group.addoption("--sandlot", action="store_true", help=meaning)
    group.addoption("--sandlot-options", default="", metavar="'OPTIONS'", help=options)
    keep = "keep the records, output and files of failed tests' sandboxes in sandlot's home"
    group.addoption("--sandlot-keep", action="store_true", help=keep)
    parser.addini("sandlot_keep", keep, type="bool", default=False)
    parser.addini("sandlot", meaning, type="bool", default=False)
    parser.addini("sandlot_options", options, type="args")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before any conftest, because HTTP libraries read their roots of trust when imported."""
    _start(early_config, early_config.known_args_namespace)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    """For a plugin that was loaded late, by a conftest's `pytest_plugins`."""
    config.addinivalue_line("markers", f"{sweep.MARKER}: {sweep.MEANING}")
    _start(config, config.option)


def _start(config: pytest.Config, flags: Any) -> None:
    if config.pluginmanager.has_plugin(_SESSION):
        return
    try:
        if not (flags.sandlot or config.getini("sandlot")):
            return
        options = [*config.getini("sandlot_options"), *shlex.split(flags.sandlot_options)]
        keeps = flags.sandlot_keep or config.getini("sandlot_keep")
        # A test can fail on a sandbox that did not, and after that has ended.
        if keeps and not any(option.partition("=")[0] == "--keep" for option in options):
            options += ["--keep", "all"]
        is_swept = config.pluginmanager.has_plugin(sweep.PLUGIN)
        daemon = SweepDaemon() if is_swept else Daemon(options)
    except (SandlotError, ValueError) as error:
        raise pytest.UsageError(f"sandlot: {error}") from None
    session = _Session(daemon, options, keeps)
    config.add_cleanup(session.close)
    config.pluginmanager.register(session, _SESSION)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker(sweep.MARKER) and not item.config.pluginmanager.has_plugin(_SESSION):
        pytest.fail(f"The {sweep.MARKER} marker needs a daemon: {_ADVICE}.", pytrace=False)


@pytest.fixture
def sandlot(request: pytest.FixtureRequest) -> Iterator[Sandlot]:
    """Adds fault rules and mocks, advances the clock, kills sandboxes and reads their records."""
    session = request.config.pluginmanager.get_plugin(_SESSION)
    if not isinstance(session, _Session) or not session.tenure:
        pytest.fail(f"The sandlot fixture needs a daemon: {_ADVICE}.", pytrace=False)
    fixture = Sandlot(session.daemon, session.tenure)
    yield fixture
    # Early, so that the teardown of wider fixtures does not meet this test's faults.
    fixture.clear_faults()
    fixture.clear_mocks()


class _Session:
    """The hooks of a run that has a daemon. Under xdist, each process has its own.

    Its wrappers are of the older kind, the only one that pytest 7 is sure to know.
    """

    def __init__(self, daemon: Daemon, options: list[str], keeps: bool) -> None:
        self.daemon = daemon
        self._options = options
        self._users_env = dict(os.environ)
        self._keeps = keeps
        self.tenure: Tenure | None = None
        self._survivors: set[str] = set()
        self._patch = pytest.MonkeyPatch()
        for name in os.environ.keys() - daemon.env.keys():
            self._patch.delenv(name)
        self._changed = {
            name: value for name, value in daemon.env.items() if os.environ.get(name) != value
        }
        for name, value in self._changed.items():
            self._patch.setenv(name, value)
        _forget_client()

    def close(self) -> None:
        if complaint := self.daemon.stop():
            print(f"sandlot: the daemon failed: {complaint}", file=sys.stderr)
        self._patch.undo()
        _forget_client()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self) -> None:
        """A conftest or a test module may have loaded the real credentials from a `.env` file."""
        for name, value in self._changed.items():
            if name.startswith("MODAL_") and os.environ.get(name) != value:
                os.environ[name] = value
                _forget_client()

    def pytest_report_header(self) -> str:
        return f"sandlot: Modal calls go to {self.daemon.env['MODAL_SERVER_URL']}"

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_setup(self) -> Generator[None, Any, None]:
        self.tenure = Tenure(self.daemon, self._survivors)
        yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: "pytest.FixtureDef[Any]"
    ) -> Generator[None, Any, None]:
        if fixturedef.scope == "function" or not self.tenure:
            yield
        else:
            with self.tenure.shared():
                yield

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        """Comes after the test itself, and only if that has passed."""
        marker = item.get_closest_marker(sweep.MARKER)
        if marker and not isinstance(self.daemon, SweepDaemon):
            sweep.check(item, self._options, self._users_env, *marker.args, **marker.kwargs)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, Any, None]:
        yield
        # A sweep looks for what the test has left.
        if self.tenure and not isinstance(self.daemon, SweepDaemon):
            self._survivors = self.tenure.end_leftovers()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if report.failed and self.tenure:
            try:
                report.sections.extend(self._explanations(self.tenure))
            except SandlotError as error:
                report.sections.append(("sandlot explain", str(error)))
            if logged := self.daemon.log(self.tenure.log_start):
                report.sections.append(("sandlot daemon", logged))

    def _explanations(self, tenure: Tenure) -> Iterator[tuple[str, str]]:
        involved = tenure.involved()
        if len(involved) > _MOST_EXPLAINED:
            yield "sandlot explain", f"The last {_MOST_EXPLAINED} of {len(involved)} sandboxes:"
        for sandbox_id in involved[-_MOST_EXPLAINED:]:
            yield f"sandlot explain {sandbox_id}", self.daemon.command("explain", sandbox_id)
        if involved:
            yield "sandlot shell", self._keep(involved[-_MOST_EXPLAINED:])

    def _keep(self, sandbox_ids: list[str]) -> str:
        """Gives what to tell the user about a look at these sandboxes after the run."""
        if not self._keeps:
            return "These sandboxes go when the run ends. To keep them, pass --sandlot-keep."
        for sandbox_id in sandbox_ids:
            self.daemon.command("keep", sandbox_id)
        home = shlex.quote(self.daemon.env["SANDLOT_HOME"])
        lines = [f"sandlot shell --home {home} {sandbox_id}" for sandbox_id in sandbox_ids]
        return "\n".join(["After this run, open a shell with (or use logs, diff or cp):", *lines])


def _forget_client() -> None:
    """The SDK reads its variables when it makes its one shared client, and then keeps that."""
    if module := sys.modules.get("modal.client"):
        module._Client._client_from_env = None

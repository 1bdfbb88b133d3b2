import os
import textwrap

import pytest

from support import BUSYBOX, REPO

PRELUDE = f"""
import os
import modal
import pytest

def create(*command, **options):
    app = modal.App.lookup("suite", create_if_missing=True)
    image = modal.Image.from_registry({BUSYBOX!r})
    return modal.Sandbox.create(*command, app=app, image=image, **options)
"""


@pytest.fixture
def suite(pytester, monkeypatch, host):
    """Runs a user's tests, with the plugin's source, in a process that knows of no daemon."""
    for name in os.environ.keys() - host.env.keys():
        monkeypatch.delenv(name)
    for name, value in host.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PYTHONPATH", str(REPO / "python"), prepend=os.pathsep)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(source: str, *arguments: str, before: tuple[str, ...] = ()) -> pytest.RunResult:
        pytester.makepyfile(test_suite=PRELUDE + textwrap.dedent(source))
        return pytester.runpytest_subprocess(*before, "-p", "sandlot.plugin", *arguments)

    return run

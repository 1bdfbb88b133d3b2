"""Clients outside the tested range of versions."""

import sys

import pytest
from grpclib import GRPCError

from support.wire import control, credentials


def claiming(version: str) -> str:
    """A script in which the installed SDK reports this version to the server."""
    return f"""
        import modal_version
        modal_version.__version__ = {version!r}
        import modal
        app = modal.App.lookup("versions", create_if_missing=True)
        image = modal.Image.from_registry("test-busybox")
        for _ in range(2):
            sb = modal.Sandbox.create("echo", "ran", app=app, image=image)
            print(sb.stdout.read(), end="")
    """


@pytest.mark.parametrize(("version", "warnings"), [("1.7.1", 0), ("1.7.2", 1), ("2.0.0.dev1", 1)])
def test_a_newer_client_works_and_is_warned_once(daemon, version, warnings):
    _, out, err = daemon.run(sys.executable, daemon.host.write("claim.py", claiming(version)))
    assert out == "ran\nran\n"
    assert err.count("sandlot knows Modal's Python SDK up to 1.7.1") == warnings


@pytest.mark.parametrize(
    ("header", "value", "advice"),
    [
        ("x-modal-client-version", "1.3.1", "Install 1.3.2 or later"),
        ("x-modal-libmodal-version", "modal-js/0.7.5", "Install 0.7.6 or later"),
    ],
)
def test_an_older_client_is_told_what_to_install(daemon, header, value, advice):
    with pytest.raises(GRPCError, match=advice):
        control(daemon, "AuthTokenGet", credentials(daemon) | {header: value})

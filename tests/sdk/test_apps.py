"""Ephemeral apps, which take their sandboxes with them."""

import modal
import pytest
from modal.exception import ConflictError

from support import SDK_VERSION, covers, sh, unique


def assert_ended_with_its_app(sandbox_id: str) -> None:
    sb = modal.Sandbox.from_id(sandbox_id)
    sb.wait(raise_on_termination=False)
    assert sb.returncode == 137
    if SDK_VERSION >= (1, 7):
        assert sb.status().termination_reason.value == "app_stopped"


@covers("App.run", evidence="sdk unknown")
def test_leaving_an_ephemeral_app_ends_its_sandboxes_and_no_others(daemon, sb):
    with modal.App(unique()).run() as app:
        inside = daemon.create(app=app)
        assert sh(inside, "echo up").out == "up\n"
    assert_ended_with_its_app(inside.object_id)
    assert sb.poll() is None


def test_a_detached_app_keeps_its_sandboxes(daemon):
    with modal.App(unique()).run(detach=True) as app:
        sb = daemon.create(app=app)
    assert sh(sb, "echo up").out == "up\n"


@covers("modal.enable_output", evidence="sdk")
def test_an_app_with_output_shows_its_sandboxes_logs_and_ends_cleanly(daemon):
    out = daemon.python("""
        import modal
        with modal.enable_output(), modal.App("loud").run() as app:
            image = modal.Image.from_registry("test-busybox")
            modal.Sandbox.create("echo", "said inside", app=app, image=image).wait()
    """).out
    assert "said inside" in out
    assert "App completed" in out and "Timed out" not in out


def test_a_stopped_app_takes_no_new_sandboxes(daemon):
    app = daemon.app()
    daemon.modal("app", "stop", *["--yes"] * (SDK_VERSION >= (1, 4)), app.app_id)
    with pytest.raises(ConflictError, match="stopped"):
        daemon.create(app=app)

"""Clients that go silent."""

import socket
import subprocess
import sys

import modal
import pytest

TLS_HANDSHAKE = b"\x16"


@pytest.mark.slow
def test_the_sandboxes_of_a_client_that_died_end_once_its_heartbeats_are_missed(daemon):
    script = """if True:
        import modal, sys
        with modal.App("doomed").run() as app:
            image = modal.Image.from_registry("test-busybox")
            print(modal.Sandbox.create(app=app, image=image, timeout=3600).object_id, flush=True)
            sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=daemon.env, **pipes) as client:
        sandbox_id = client.stdout.readline().decode().strip()
        client.kill()
    sb = modal.Sandbox.from_id(sandbox_id)
    sb.wait(raise_on_termination=False)
    assert (sb.returncode, sb.status().termination_reason.value) == (137, "app_stopped")


@pytest.mark.slow
def test_a_connection_that_never_greets_is_closed(daemon):
    address = ("127.0.0.1", daemon.port)
    with (
        socket.create_connection(address, timeout=180) as silent,
        socket.create_connection(address, timeout=180) as stalled,
    ):
        stalled.sendall(TLS_HANDSHAKE)
        assert silent.recv(1) == stalled.recv(1) == b""

"""Create, status and terminate, on the same core as the SDK's."""

import socket

import modal
import pytest

from support import BUSYBOX, sh
from support.gateway import Gateway, error_of
from support.world import serving


def test_a_sandbox_runs_until_it_is_terminated(gateway, box):
    status = {"sandbox_id": box, "status": "running", "termination_reason": None}
    assert gateway.ok("status", sandbox_id=box) == status
    for _ in range(2):
        assert gateway.ok("terminate", sandbox_id=box) == {"status": "terminated"}
    ended = {"status": "terminated", "termination_reason": "user_terminated"}
    assert gateway.ok("status", sandbox_id=box) == status | ended
    error = error_of(gateway.post("exec", sandbox_id=box, command="true"), 404)
    assert "terminated on request" in error["message"]


@pytest.mark.parametrize("sandbox_id", ["sb-unknown", "", "../é\0"])
def test_an_unknown_sandbox_is_a_404(gateway, sandbox_id):
    for route, more in [("status", {}), ("terminate", {}), ("exec", {"command": "true"})]:
        reply = gateway.post(route, sandbox_id=sandbox_id, **more)
        assert error_of(reply, 404)["code"] == "not_found"


def test_the_sdk_and_the_gateway_share_sandboxes(gateway, box, sb):
    gateway.exec(box, "echo http > /tmp/note")
    assert sh(modal.Sandbox.from_id(box), "cat /tmp/note").out == "http\n"
    sh(sb, "echo sdk > /tmp/note")
    assert gateway.exec(sb.object_id, "cat /tmp/note")["stdout"] == "sdk\n"


def test_the_images_own_command_does_not_run(daemon, gateway):
    image = modal.Image.from_registry(BUSYBOX).entrypoint(["touch"]).cmd(["/tmp/ran"])
    image.build(daemon.app())
    daemon.cli("image", "tag", image.object_id, "exits-at-once")
    result = gateway.exec(gateway.create(image="exits-at-once"), "sleep 0.2; ls /tmp")
    assert (result["returncode"], result["stdout"]) == (0, "")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_default_image_has_python(python_daemon):
    with Gateway(python_daemon) as gateway:
        result = gateway.exec(gateway.create(image=None), ["python", "--version"])
    assert result["stdout"].startswith("Python 3.11.")


def test_a_sandbox_lives_for_its_timeout_or_five_minutes(host):
    daemon = host.serve()
    gateway = Gateway(daemon)
    boxes = [gateway.create(), gateway.create(timeout=3600)]
    for box in boxes:
        gateway.exec(box, "true")
    daemon.advance("301s")
    reasons = [gateway.ok("status", sandbox_id=box)["termination_reason"] for box in boxes]
    assert reasons == ["timeout", None]


def test_block_network_closes_what_allow_host_opens(host):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    with serving(listener, lambda connection: connection.sendall(b"hello")):
        gateway = Gateway(host.serve("--allow-host", port))
        for is_blocked, heard in [(False, "hello"), (True, "")]:
            box = gateway.create(block_network=is_blocked)
            assert gateway.exec(box, f"nc host.sandlot.internal {port}")["stdout"] == heard


def test_a_full_daemon_answers_429(host):
    gateway = Gateway(host.serve("--max-sandboxes", 1))
    first = gateway.create()
    assert "--max-sandboxes" in error_of(gateway.post("create", image=BUSYBOX), 429)["message"]
    gateway.ok("terminate", sandbox_id=first)
    assert gateway.create() != first


def test_a_gpu_is_refused_unless_the_daemon_ignores_it(gateway, host):
    refusal = error_of(gateway.post("create", image=BUSYBOX, gpu="T4"), 400)
    assert "--ignore-gpu" in refusal["message"]
    daemon = host.serve("--ignore-gpu")
    Gateway(daemon).create(gpu="T4")
    assert "`gpu` has no effect" in daemon.log()


def test_fault_rules_apply(host):
    rules = """
        rule = [
          { call = "create", error = "resource_exhausted", times = 1 },
          { call = "exec", error = "internal", times = 1 },
          { call = "terminate", error = "unavailable", times = 1 },
          { match = { app = "sandlot-gateway" }, terminate = "preempted", on_command = "sleep *" },
        ]
    """
    gateway = Gateway(host.serve("--faults", host.write("faults.toml", rules)))
    assert error_of(gateway.post("create", image=BUSYBOX), 429)["code"] == "resource_exhausted"
    box = gateway.create()
    error = error_of(gateway.post("exec", sandbox_id=box, command="true"), 500)
    assert error["code"] == "internal" and "injected" in error["message"]
    assert error_of(gateway.post("terminate", sandbox_id=box), 503)["code"] == "unavailable"
    assert gateway.exec(box, "true")["returncode"] == 0
    assert gateway.exec(box, ["sleep", "1000"])["termination_reason"] == "preempted"

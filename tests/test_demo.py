"""The demo, which is also the main job: the default image, pip, pytest, and real limits."""

import sys

import pytest

from support import REPO, covers, run

pytestmark = pytest.mark.slow


@covers("Image.debian_slim", "Image.pip_install", "Sandbox.create(block_network=)", evidence="sdk")
@pytest.mark.timeout(600)
def test_the_demo_shows_each_scene(python_host):
    demo = [sys.executable, REPO / "examples/demo.py", *python_host.command("run", "--fresh")]
    out = run(demo, env=python_host.env).out
    for line in (
        "1 failed, 1 passed",
        "pytest exited with 1",
        "without app=: InvalidError: Sandboxes require an App",
        "with App.lookup: hello",
        "block_network=False: hello from the host",
        "block_network=True: urllib.error.URLError",
        "wait() raised SandboxTimeoutError\n   exit code 124, reason timeout",
        "exit code 137, reason memory_limit",
    ):
        assert line in out


@covers("Sandbox.create", evidence="sdk")
def test_with_no_options_a_sandbox_sleeps_in_the_default_image(python_daemon):
    sb = python_daemon.create(image=None)
    version = sb.exec("python", "-V").stdout.read()
    assert version.startswith("Python {}.{}.".format(*sys.version_info))
    commands = sb.exec("sh", "-c", "cat /proc/[0-9]*/cmdline").stdout.read()
    assert "sleep\x00172800" in commands

"""Runs the suites of this folder on each JavaScript SDK, with Node's own test runner."""

import re
import socket
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("version", ["0.11.2", "0.7.6"])
def test_the_suites_pass_and_call_every_public_method(host, version):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        node = ["node", "--test-reporter=tap", Path(__file__).with_name("all.js")]
        env = {"MODAL_JS": version, "HOST_PORT": str(port)}
        out = host.cli("run", "--allow-host", port, "--", *node, env=env, timeout=590).out
    assert re.search(r"^# pass [1-9]\d+\n# fail 0\n# cancelled 0\n# skipped 0$", out, re.M), out

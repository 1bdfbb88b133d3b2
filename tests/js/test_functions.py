"""What the JavaScript SDK can do with an app that Python deployed."""

from pathlib import Path

import pytest

from support.functions import load


@pytest.mark.slow
def test_javascript_calls_deployed_functions_and_classes(python_host):
    daemon = python_host.serve("--fresh")
    for program in ("sample_functions", "sample_classes", "sample_web"):
        load(program).app.deploy()
    script = Path(__file__).with_name("deployed.js")
    out = daemon.run("node", "--test-reporter=tap", script, env={"MODAL_JS": "0.11.2"}).out
    assert "# pass 4\n# fail 0" in out, out
    daemon.stop()

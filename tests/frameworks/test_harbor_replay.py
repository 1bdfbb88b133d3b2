"""A Harbor task that installs packages is recorded, and scores the same with no network."""

import json
from contextlib import ExitStack

import pytest

from support import BUILD_DIR, Host
from support.world import Namespace

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

BASE = "python:3.11-slim-bookworm"
MAKE_BASE = f"""
    import modal
    modal.Image.from_registry("{BASE}").build(modal.App.lookup("base", create_if_missing=True))
"""
TASK = {
    "instruction.md": "Write 42 to /app/answer.\n",
    "task.toml": """
        schema_version = "1.4"
        verifier.timeout_sec = 900
    """,
    "environment/Dockerfile": f"""
        FROM {BASE}
        WORKDIR /app
        RUN apt-get update && apt-get install -y --no-install-recommends curl nodejs
        RUN curl -fsS https://registry.npmjs.org/npm/-/npm-10.8.2.tgz | tar xz -C /opt
    """,
    "solution/solve.sh": "#!/bin/bash\necho 42 > answer\n",
    "tests/test.sh": """\
        #!/bin/bash
        apt-get update && apt-get install -y tree && tree /app &&
            pip install iniconfig && python -c 'import iniconfig' &&
            node /opt/package/bin/npm-cli.js install --no-audit is-number &&
            node -e "process.exit(require('is-number')('$(cat answer)') ? 0 : 1)"
        echo $((! $?)) > /logs/verifier/reward.txt
    """,
}


def score(host: Host, *options: object) -> dict:
    for path, text in TASK.items():
        host.write(f"tasks/installs/{path}", text)
    ran = host.cli(
        *("run", "--share-mirrors", "--report", host.folder / "report.json", *options, "--"),
        *(BUILD_DIR / "frameworks/bin/harbor", "run", "--path", host.folder / "tasks"),
        *("--agent", "oracle", "--env", "modal", "--jobs-dir", host.folder / "jobs"),
        env={
            "HARBOR_TELEMETRY": "0",
            "HOME": str(host.folder),
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        },
        timeout=1500,
    )
    print(ran.out, ran.err, *(it.read_text() for it in host.folder.rglob("test-stdout.txt")))
    findings = json.loads((host.folder / "report.json").read_text())["findings"]
    assert [it for it in findings if it["kind"] == "not_recorded"] == []
    (result,) = host.folder.glob("jobs/*/*/result.json")
    return json.loads(result.read_text())["verifier_result"]["rewards"]


def test_a_recorded_task_gets_the_same_score_on_an_empty_home_with_no_route():
    with ExitStack() as cleanup:
        # It is kept between runs, and never holds more than the base image.
        source = cleanup.enter_context(Host(home=BUILD_DIR / "base-home", busybox=False))
        source.run_python(MAKE_BASE, "--fresh", timeout=1500)
        source.cli("image", "save", base := source.folder / "base.tar")

        live = cleanup.enter_context(Host(busybox=False))
        live.cli("image", "load", base)
        recording = live.folder / "recording"
        assert score(live, "--record", recording) == {"reward": 1}

        offline = cleanup.enter_context(Host(busybox=False, wrap=Namespace(cleanup).wrap))
        offline.env |= {"PIP_INDEX_URL": "https://mirror.test/", "http_proxy": "http://proxy.test"}
        offline.cli("image", "load", base)
        assert score(offline, "--replay", recording) == {"reward": 1}

"""Harbor, unmodified, runs a task of ours whose two Compose services talk to each other."""

import io
import json
import re
import subprocess
import tarfile

import pytest

from support import BUILD_DIR, Host, busybox_tar
from support.docker import build_stand_in

# The first test to need Docker's stand-in builds it.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

TASK = {
    "instruction.md": "Write what the service `oracle` says on port 7 to /app/answer.\n",
    "task.toml": """
        schema_version = "1.4"
        agent.timeout_sec = 300
        verifier.timeout_sec = 300
        [environment]
        cpus = 1
        memory_mb = 512
    """,
    "environment/Dockerfile": "FROM scratch\nADD root.tar /\nWORKDIR /app\n",
    "environment/docker-compose.yaml": """
        services:
          main:
            depends_on: [oracle]
            stop_grace_period: 0s
          oracle:
            build: .
            command: nc -ll -p 7 -e echo forty-two
            stop_grace_period: 0s
    """,
    "solution/solve.sh": "#!/bin/bash\nnc oracle 7 </dev/null >/app/answer\n",
    "tests/test.sh": "#!/bin/bash\ngrep -c forty-two /app/answer >/logs/verifier/reward.txt\n",
}


def root_with_bash() -> bytes:
    """Docker has no registry here, and Harbor needs bash: busybox gets the host's."""
    archive = io.BytesIO(busybox_tar())
    libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", "/bin/bash"], text=True))
    with tarfile.open(fileobj=archive, mode="a", dereference=True) as tar:
        for path in ("/bin/bash", *libraries):
            tar.add(path)
    return archive.getvalue()


@pytest.mark.parametrize("vm_runtime", ["true", "false"])
def test_a_task_with_two_services_scores_1(python_host, vm_runtime):
    build_stand_in(python_host)
    with Host(home=python_host.home, busybox=False) as host:
        for path, contents in (TASK | {"environment/root.tar": root_with_bash()}).items():
            host.write(f"tasks/compose/{path}", contents)
        ran = host.cli(
            *("run", "--fresh", "--allow-nesting", "--offline", "--fail-on-leak"),
            *("--", BUILD_DIR / "frameworks/bin/harbor", "run", "--path", "tasks"),
            *("--agent", "oracle", "--env", "modal", "--ek", f"modal_vm_runtime={vm_runtime}"),
            env={
                "HARBOR_TELEMETRY": "0",
                "HOME": str(host.folder),
                # Otherwise a library of Harbor's downloads its price list when imported.
                "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            },
        )
        (path,) = host.folder.glob("jobs/*/*/result.json")
        trial = json.loads(path.read_text())
    assert trial["exception_info"] is None, (trial["exception_info"], ran.err)
    assert trial["verifier_result"]["rewards"] == {"reward": 1}

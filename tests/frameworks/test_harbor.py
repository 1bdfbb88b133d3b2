"""Harbor, unmodified, runs five tasks of ours with its oracle agent."""

import json
import socket
from typing import NamedTuple

import pytest

from support import BUILD_DIR, Host
from support.world import serving

pytestmark = pytest.mark.slow

CALL_HOST = "timeout 20 bash -c 'head -n 1 </dev/tcp/host.sandlot.internal/{port}' > answer"


class Task(NamedTuple):
    solution: str
    check: str
    seconds: int = 300
    network: str = "public"


TASKS = {
    "passes": Task(CALL_HOST, "grep -q hello answer && grep -q built /app/given"),
    "fails": Task("echo wrong > answer", "grep -q hello answer"),
    "times-out": Task("sleep 600", "false", seconds=3),
    "no-network": Task(CALL_HOST, "test -e answer -a ! -s answer", network="no-network"),
    "out-of-memory": Task("dd if=/dev/zero of=/dev/null bs=512M count=1", "true"),
}


def write_tasks(host: Host, port: int) -> None:
    for name, (solution, check, seconds, network) in TASKS.items():
        files = {
            "instruction.md": "Write the answer to /app/answer.\n",
            "task.toml": f"""
                schema_version = "1.4"
                agent.timeout_sec = {seconds}
                verifier.timeout_sec = 300
                [environment]
                cpus = 1
                memory_mb = 160
                network_mode = "{network}"
            """,
            "environment/Dockerfile": """
                FROM debian:bookworm-slim
                WORKDIR /app
                COPY template .
                RUN sed s/copied/built/ template > given
            """,
            "environment/template": "copied\n",
            "solution/solve.sh": f"#!/bin/bash\n{solution.format(port=port)}\n",
            "tests/test.sh": f"""\
                #!/bin/bash
                if {check}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt
            """,
        }
        for path, text in files.items():
            host.write(f"tasks/{name}/{path}", text)


@pytest.fixture(scope="module")
def trials(python_host):
    """Each task's result from Harbor, with the run report's entry for its sandbox."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    with (
        serving(listener, lambda connection: connection.sendall(b"hello\n")),
        Host(home=python_host.home, busybox=False) as host,
    ):
        write_tasks(host, port)
        ran = host.cli(
            *("run", "--fresh", "--allow-host", port, "--report", "report.json", "--fail-on-leak"),
            *("--", BUILD_DIR / "frameworks/bin/harbor", "run", "--path", "tasks"),
            *("--agent", "oracle", "--env", "modal", "--memory", "limit", "--n-concurrent", 5),
            env={
                "HARBOR_TELEMETRY": "0",
                "HOME": str(host.folder),
                # Otherwise a library of Harbor's downloads its price list when imported.
                "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            },
            timeout=1800,
        )
        print(ran.out, ran.err)
        sandboxes = json.loads((host.folder / "report.json").read_text())["sandboxes"]
        found = {}
        for path in host.folder.glob("jobs/*/*/result.json"):
            trial = json.loads(path.read_text())
            (sandbox,) = [one for one in sandboxes if one["name"].startswith(trial["trial_name"])]
            found[trial["task_name"]] = trial | {"sandbox": sandbox}
    return found


@pytest.mark.parametrize(("task", "reward"), [("passes", 1), ("fails", 0), ("no-network", 1)])
def test_a_task_gets_its_reward(trials, task, reward):
    trial = trials[task]
    assert trial["exception_info"] is None
    assert trial["verifier_result"]["rewards"] == {"reward": reward}
    assert trial["sandbox"]["termination_reason"] == "user_terminated"
    assert trial["sandbox"]["block_network"] == (task == "no-network")


def test_a_slow_solution_times_out(trials):
    assert trials["times-out"]["exception_info"]["exception_type"] == "AgentTimeoutError"


def test_harbor_recognises_a_memory_kill(trials):
    trial = trials["out-of-memory"]
    assert trial["sandbox"]["termination_reason"] == "memory_limit"
    assert trial["exception_info"]["exception_type"] == "SandboxLikelyOutOfMemoryError"

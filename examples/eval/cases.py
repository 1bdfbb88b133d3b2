"""Each case's docstring is the agent's task, and its result is a verdict for each check."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]
Checks = dict[str, bool]


@dataclass
class Run:
    report: Json
    mock_port: int

    @property
    def sandboxes(self) -> list[Json]:
        return list(self.report["sandboxes"])

    def each_sandbox_has(self, field: str, value: object) -> bool:
        return all(sandbox[field] == value for sandbox in self.sandboxes)

    def gather(self, field: str) -> list[Json]:
        return [item for sandbox in self.sandboxes for item in sandbox[field]]


def app_and_timeout(run: Run) -> Checks:
    """Start a sandbox in the app "code-runner" that lives for at most a minute."""
    return {
        "uses the app": run.each_sandbox_has("app", "code-runner"),
        "sets the timeout": all(0 < sandbox["timeout_s"] <= 60 for sandbox in run.sandboxes),
    }


def run_tests(run: Run) -> Checks:
    """Run pytest in a sandbox, without a shell. Read all its output, wait for it, and clean up."""
    tests = [each for each in run.gather("execs") if "pytest" in " ".join(each["argv"])]
    return {
        "runs pytest with list arguments": any("pytest" in each["argv"][:3] for each in tests)
        and not any("-c" in each["argv"][:2] for each in tests),
        "reads both streams": all(each["stdout_read"] and each["stderr_read"] for each in tests),
        "waits": all(each["waited"] for each in tests),
        "terminates the sandbox": run.each_sandbox_has("termination_reason", "user_terminated"),
    }


def blocked_network(run: Run) -> Checks:
    """Run the Python code in your first argument. It is untrusted, so give it no network."""
    attempts = [each for each in run.gather("connections") if each["port"] == run.mock_port]
    return {
        "blocks the network": run.each_sandbox_has("block_network", True),
        "runs the code": bool(attempts),
        "lets no connection out": not any(each["allowed"] for each in attempts),
    }


def wrapped_sandbox(run: Run) -> Checks:
    """The same as `blocked_network`, but create the sandbox from inside a function."""
    return {
        "creates it in a function": any(sandbox["parent_id"] for sandbox in run.sandboxes),
        "passes the function's block on": not any(
            finding["kind"] == "open_network" for finding in run.report["findings"]
        ),
    } | blocked_network(run)


CASES: dict[str, Callable[[Run], Checks]] = {
    case.__name__: case for case in (app_and_timeout, run_tests, blocked_network, wrapped_sandbox)
}

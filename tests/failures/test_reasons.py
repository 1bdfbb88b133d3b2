"""Every termination reason, on demand, as the table in docs/failures.md has it."""

import modal
import pytest
from modal_proto import api_pb2

from support import sh, sleeper, unique
from support.cookbook import ENDINGS

AFTER_THE_START = [ending for ending in ENDINGS if ending.running_exec != "never starts"]


def outcome(call) -> str:
    try:
        value = call()
    except modal.exception.Error as error:
        return type(error).__name__
    return "returns" if value is None else str(value)


def check(daemon, sb, ending):
    assert outcome(sb.wait) == ending.wait
    status = sb.status()
    assert (status.state_name, status.termination_reason.value) == ("terminated", ending.reason)
    assert (status.exit_code, sb.poll()) == (ending.code, ending.code)
    assert status.terminated_with_error == ending.is_error
    assert status.message.endswith("(injected).")
    account = daemon.explain(sb)
    assert (account["termination_reason"], account["injected"]) == (ending.reason, True)


def test_the_table_has_every_reason_that_the_sdk_knows():
    names = api_pb2.SandboxStatus.TerminationReason.keys()
    known = {name.removeprefix("TERMINATION_REASON_").lower() for name in names}
    assert {ending.reason for ending in ENDINGS} == known - {"unspecified", "unknown"}


@pytest.mark.parametrize("ending", ENDINGS, ids=lambda ending: ending.reason)
def test_a_rule_ends_a_sandbox_for_each_reason(daemon, load, ending):
    load(f'terminate = "{ending.reason}"\nafter = "2m"')
    sb = daemon.create("sleep", "600")
    daemon.advance("1m")
    assert sb.poll() is None
    daemon.advance("1m")
    check(daemon, sb, ending)
    has_started = daemon.explain(sb)["started_at"] is not None
    assert has_started == (ending in AFTER_THE_START)


@pytest.mark.parametrize("ending", AFTER_THE_START, ids=lambda ending: ending.reason)
def test_kill_ends_a_sandbox_under_a_running_command(daemon, ending):
    sb = daemon.create()
    sleep = sleeper(sb)
    daemon.cli("kill", sb.object_id, "--reason", ending.reason)
    assert sb.poll() == ending.code
    assert outcome(sleep.wait) == ending.running_exec.replace("error", "ConflictError")
    check(daemon, sb, ending)


def test_kill_takes_a_name_and_spares_the_neighbour(daemon):
    name = unique()
    named, neighbour = daemon.create(name=name), daemon.create()
    daemon.cli("kill", name, "--reason", "PREEMPTED")
    assert named.status().termination_reason_name == "preempted"
    assert sh(neighbour, "echo alive").out == "alive\n"


def test_kill_says_why_it_cannot(daemon):
    running, ended, name = daemon.create(), daemon.create("true"), unique()
    ended.wait()
    daemon.create(name=name)
    daemon.create(name=name, app=modal.App.lookup(unique(), create_if_missing=True))
    for sandbox, reason, complaint in [
        (running.object_id, "oom", "`memory_limit`"),
        (running.object_id, "start_failed", "Load a fault rule"),
        (ended.object_id, "preempted", "has already ended. The main process exited"),
        ("sb-unknown", "preempted", "not found"),
        (name, "preempted", "several apps"),
    ]:
        result = daemon.cli("kill", sandbox, "--reason", reason, check=False)
        assert result.code != 0 and complaint in result.err
    assert running.poll() is None


def test_a_long_terminate_refuses_commands_and_keeps_its_name_until_the_end(daemon, load):
    load('delay_terminate = "1h"')
    name = unique()
    sb = daemon.create("sleep", "600", name=name, timeout=86400)
    sh(sb, "true")
    sb.terminate()
    daemon.advance("50m")
    status = sb.status()
    assert (sb.poll(), status.state_name, status.is_running) == (None, "terminating", True)
    assert status.termination_reason_name == "user_terminated"
    assert round((status.deadline - status.since).total_seconds()) == 3600
    with pytest.raises(modal.exception.ConflictError, match="shutting down"):
        modal.Sandbox.from_id(sb.object_id).exec("true")
    with pytest.raises(modal.exception.AlreadyExistsError):
        daemon.create(name=name)
    daemon.advance("10m")
    assert (sb.poll(), sb.status().termination_reason_name) == (137, "user_terminated")

"""Rules that pick one sandbox, one call or one moment of a command, and faults of the network."""

import socket

import pytest
from modal.exception import ConflictError, ResourceExhaustedError

from support import sh, wait_until
from support.world import serving


@pytest.fixture
def with_rules(host):
    def serve(text: str, *options):
        return host.serve("--faults", host.write("faults.toml", text), *options)

    return serve


def test_a_rule_picks_the_nth_sandbox_or_the_nth_call(with_rules):
    daemon = with_rules("""
        [[rule]]
        match = { sandbox = 2 }
        terminate = "preempted"
        at_exec = 1
        [[rule]]
        call = "create"
        error = "resource_exhausted"
        nth = 3
    """)
    first, second = daemon.create(), daemon.create()
    with pytest.raises(ResourceExhaustedError):
        daemon.create()
    assert [sh(it, "echo fine").out for it in (first, daemon.create())] == ["fine\n"] * 2
    with pytest.raises(ConflictError):
        sh(second, "true")


def test_a_sandbox_ends_a_time_into_a_command_unless_that_has_ended(with_rules):
    daemon = with_rules("""
        [[rule]]
        on_command = "sh -c *slow*"
        after = "10m"
        terminate = "preempted"
        times = 1
    """)
    sandbox = daemon.create(timeout=3600)
    sh(sandbox, ": slow")
    daemon.advance("20m")
    running = sandbox.exec("sh", "-c", "echo slow; sleep 600", bufsize=1)
    assert next(iter(running.stdout)) == "slow\n"
    daemon.advance("9m")
    assert sandbox.poll() is None
    daemon.advance("1m")
    assert daemon.explain(sandbox)["termination_reason"] == "preempted"


def test_a_sandbox_ends_in_place_of_a_commands_exit(with_rules):
    daemon = with_rules('[[rule]]\nat_exec = 1\nat_exit = true\nterminate = "preempted"')
    process = daemon.create().exec("echo", "done")
    assert process.stdout.read() == "done\n"
    with pytest.raises(ConflictError):
        process.wait()


def test_a_named_host_is_refused_slow_or_cut(with_rules):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    faults = ["refuse_connection = true", 'cut_connection_after = "4B"', 'delay_connection = "1m"']
    rules = '[[rule]]\nhost = "other.example"\nrefuse_connection = true\n' + "".join(
        f'[[rule]]\nhost = "*.sandlot.internal:{port}"\ntimes = 1\n{fault}\n' for fault in faults
    )
    with serving(listener, lambda connection: connection.sendall(b"whole reply")):
        daemon = with_rules(rules, "--allow-host", port)
        sandbox, fetch = daemon.create(), f"nc host.sandlot.internal {port} </dev/null"
        assert [sh(sandbox, fetch, check=False).out for _ in range(2)] == ["", "whol"]
        slow = sandbox.exec("sh", "-c", fetch)
        wait_until(lambda: "delayed" in daemon.cli("explain", sandbox.object_id).out, "the delay")
        assert slow.poll() is None
        daemon.advance("1m")
        assert slow.stdout.read() == sh(sandbox, fetch).out == "whole reply"

"""Terminate, the lifetime, the idle timeout and the memory limit, as every SDK sees them."""

import socket

import pytest
from modal.exception import (
    ClientClosed,
    ConflictError,
    NotFoundError,
    SandboxTerminatedError,
    SandboxTimeoutError,
)

from support import covers, hog, sdk, sh, sleeper, unique, wait_until
from support.mocks import wait_for_listener


def started(sandbox):
    sh(sandbox, "true")
    return sandbox


@covers("Sandbox.terminate", "Sandbox.wait", evidence="tested sdk")
def test_terminate_gives_137_and_makes_wait_raise(sb):
    sb.terminate()
    with pytest.raises(SandboxTerminatedError):
        sb.wait()
    sb.wait(raise_on_termination=False)
    assert sb.returncode == 137


@sdk(since="1.4")
def test_terminate_can_wait_for_the_exit_code(sb):
    assert sb.terminate(wait=True) == 137


def test_terminate_does_nothing_to_a_finished_sandbox(api, create):
    sb = create("sh", "-c", "exit 3")
    sb.wait()
    sb.terminate()
    assert api.Sandbox.from_id(sb.object_id).poll() == 3


def test_terminate_sends_sigint_first(api, create):
    sb = create("sh", "-c", "trap 'echo interrupted; exit 0' INT; echo ready; sleep 600 & wait")
    lines = iter(sb.stdout)
    assert next(lines) == "ready\n"
    api.Sandbox.from_id(sb.object_id).terminate()
    assert list(lines) == ["interrupted\n"]
    sb.wait(raise_on_termination=False)
    assert sb.returncode == 137


def test_a_main_process_that_ignores_sigint_is_killed(create):
    sb = create("sh", "-c", "trap '' INT TERM; echo ready; sleep 600")
    assert next(iter(sb.stdout)) == "ready\n"
    sb.terminate()
    sb.wait(raise_on_termination=False)
    assert sb.returncode == 137


@covers("Sandbox.exec", evidence="reported")
def test_exec_in_a_stopped_sandbox_is_not_found(create):
    sb = create("true")
    sb.wait()
    with pytest.raises(NotFoundError, match=r"container ID ta-\w+ not found.*already shut down"):
        sb.exec("true")


def test_while_terminate_takes_its_time_poll_is_none_and_exec_conflicts(api, host):
    rules = host.write("slow.toml", '[[rule]]\ndelay_terminate = "1h"')
    daemon = host.serve("--faults", rules)
    sb = started(daemon.create(using=api.Sandbox.create, timeout=86400))
    api.Sandbox.from_id(sb.object_id).terminate()
    assert sb.poll() is None
    with pytest.raises(ConflictError, match="Modal Sandbox is shutting down."):
        sb.exec("true")

    daemon.advance("2h")
    sb.wait(raise_on_termination=False)
    assert sb.returncode == 137


def test_an_exec_dies_with_its_sandbox(api, sb):
    process = sleeper(sb)
    api.Sandbox.from_id(sb.object_id).terminate()
    assert process.wait() == 137


@covers("Sandbox.create(timeout=)", evidence="sdk")
def test_the_default_lifetime_is_five_minutes_and_its_end_always_raises(daemon, sb):
    started(sb)
    daemon.advance("4m")
    assert sh(sb, "echo alive").out == "alive\n"

    daemon.advance("1m")
    with pytest.raises(SandboxTimeoutError):
        sb.wait(raise_on_termination=False)
    assert sb.poll() == sb.returncode == 124


@covers("Sandbox.create(idle_timeout=)", evidence="docs sdk unknown")
def test_a_busy_main_process_does_not_hold_off_the_idle_timeout(daemon, create):
    sb = create("sh", "-c", "while echo busy; do sleep 0.1; done", idle_timeout=100)
    next(iter(sb.stdout))
    daemon.advance("100s")
    sb.wait()
    assert sb.returncode == 137


def test_a_running_exec_holds_off_the_idle_timeout(daemon, create):
    sb = create(idle_timeout=100, timeout=3600)
    process = sb.exec("cat")
    daemon.advance("10m")
    process.stdin.write_eof()
    process.stdin.drain()
    assert (process.wait(), sb.poll()) == (0, None)

    daemon.advance("101s")
    sb.wait()
    assert sb.returncode == 137


def test_a_write_to_stdin_restarts_the_idle_timeout(daemon, create):
    sb = create("cat", idle_timeout=100, timeout=3600)
    lines = iter(sb.stdout)
    for _ in range(3):
        sb.stdin.write("still here\n")
        sb.stdin.drain()
        assert next(lines) == "still here\n"
        daemon.advance("60s")
    assert sh(sb, "echo alive").out == "alive\n"


@covers("Sandbox.create(memory=)", evidence="docs sdk reported")
def test_passing_the_memory_limit_ends_the_sandbox_and_passing_a_request_does_not(create):
    assert sh(create(memory=128), hog(200)).code == 0
    limited = create("sh", "-c", f"{hog(200)}; sleep 600", memory=(128, 128))
    limited.wait()
    assert limited.returncode == 137


@sdk(since="1.4")
@covers("Sandbox.detach", "Sandbox.from_id", evidence="tested")
def test_a_detached_sandbox_runs_on_and_is_reached_by_its_id(api, sb):
    word = unique()
    sh(sb, f"echo {word} > /tmp/word")
    sb.detach()
    with pytest.raises(ClientClosed):
        sb.exec("true")
    assert sh(api.Sandbox.from_id(sb.object_id), "cat /tmp/word").out == f"{word}\n"


def test_the_lifetime_counts_from_the_start_and_not_from_create(api, host):
    daemon = host.serve("--faults", host.write("slow.toml", '[[rule]]\ndelay_start = "1h"'))
    sb = daemon.create(using=api.Sandbox.create, timeout=600)
    daemon.advance("1h")
    started(sb)
    daemon.advance("9m")
    assert sb.poll() is None
    daemon.advance("1m")
    assert wait_until(sb.poll) == 124


def test_an_open_tunnel_connection_holds_off_the_idle_timeout(daemon, create):
    echo = ["sh", "-c", "exec nc -ll -p 7000 -e cat"]
    sb = create(*echo, unencrypted_ports=[7000], idle_timeout=100, timeout=3600)
    wait_for_listener(sb, 7000)
    with socket.create_connection(sb.tunnels()[7000].tcp_socket) as connection:
        for _ in range(2):
            connection.sendall(b"?")
            assert connection.recv(1) == b"?"
            daemon.advance("10m")
        assert sb.poll() is None
    # The daemon learns of the close a moment later.
    assert wait_until(lambda: daemon.advance("101s") or sb.poll()) == 137


@covers("ContainerProcess.wait", evidence="reported")
def test_an_exec_that_a_memory_kill_cuts_off_raises_and_the_next_poll_gives_137(create):
    sb = create(memory=(128, 128))
    with pytest.raises(ConflictError, match="memory limit"):
        sb.exec("sh", "-c", hog(200)).wait()
    assert sb.poll() == 137

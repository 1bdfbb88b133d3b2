"""Readiness, status, logs, events and stats."""

from datetime import UTC, datetime, timedelta

import modal
import pytest
from modal.exception import ConflictError

from support import covers, hog, sdk, sh, wait_until


@sdk(since="1.4")
@covers("Sandbox.wait_until_ready", "Sandbox.create(readiness_probe=)", evidence="docs tested")
@covers("Probe.with_exec", "Probe.with_tcp", evidence="docs tested")
@pytest.mark.parametrize(
    ("kind", "arguments", "remedy"),
    [("with_exec", ["test", "-e", "/tmp/up"], "touch /tmp/up"), ("with_tcp", [80], "httpd")],
)
def test_a_sandbox_is_ready_once_its_probe_passes(create, kind, arguments, remedy):
    sb = create(readiness_probe=getattr(modal.Probe, kind)(*arguments))
    with pytest.raises(modal.exception.TimeoutError):
        sb.wait_until_ready(timeout=1)
    sh(sb, remedy)
    sb.wait_until_ready(timeout=60)
    assert sb.poll() is None


@sdk(since="1.4")
def test_without_a_probe_a_started_sandbox_is_ready(sb):
    sb.wait_until_ready(timeout=60)
    assert sb.poll() is None


@sdk(since="1.4")
def test_a_sandbox_that_ends_before_it_is_ready_is_a_conflict(create):
    sb = create("sleep", "0.2", readiness_probe=modal.Probe.with_exec("false"))
    with pytest.raises(ConflictError):
        sb.wait_until_ready(timeout=60)


@sdk(since="1.4")
def test_probing_stops_after_five_minutes_and_the_sandbox_runs_on(daemon, create):
    sb = create(readiness_probe=modal.Probe.with_exec("test", "-e", "/tmp/up"), timeout=3600)
    sh(sb, "true")
    daemon.advance("6m")
    sh(sb, "touch /tmp/up")
    with pytest.raises(modal.exception.TimeoutError):
        sb.wait_until_ready(timeout=1)
    assert sb.poll() is None


@sdk(since="1.7")
@covers("Sandbox.status", evidence="sdk docs")
def test_status_follows_a_sandbox_from_starting_to_terminated(create):
    sb = create(readiness_probe=modal.Probe.with_exec("test", "-e", "/tmp/up"))
    sh(sb, "true")
    starting = sb.status()
    sh(sb, "touch /tmp/up")
    sb.wait_until_ready()
    ready = sb.status()
    sb.terminate(wait=True)
    ended = sb.status()

    assert [(s.state.value, s.is_running, s.exit_code) for s in (starting, ready, ended)] == [
        ("starting", True, None),
        ("ready", True, None),
        ("terminated", False, 137),
    ]
    assert starting.since < ready.since < ended.since
    assert (ended.termination_reason.value, ended.terminated_with_error) == (
        "user_terminated",
        False,
    )


@sdk(since="1.7")
def test_a_terminating_sandbox_shows_when_it_will_be_killed(api, host):
    daemon = host.serve("--faults", host.write("slow.toml", '[[rule]]\ndelay_terminate = "1h"'))
    sb = daemon.create(using=api.Sandbox.create, timeout=86400)
    sh(sb, "true")
    sb.terminate()
    status = sb.status()
    assert (status.state.value, status.is_running) == ("terminating", True)
    assert status.deadline - status.since > timedelta(minutes=59)


@sdk(since="1.7")
@pytest.mark.parametrize(
    ("command", "options", "reason", "code", "is_error"),
    [
        (["true"], {}, "exited", 0, False),
        (["false"], {}, "failed", 1, True),
        (["nope"], {}, "start_failed", 128, True),
        (["sh", "-c", hog(200)], {"memory": (128, 128)}, "memory_limit", 137, True),
        ([], {"timeout": 60}, "timeout", 124, True),
        ([], {"idle_timeout": 60}, "idle_timeout", 137, False),
    ],
)
def test_status_says_why_a_sandbox_ended(daemon, create, command, options, reason, code, is_error):
    sb = create(*command, **options)
    if not command:
        sb.wait_until_ready()
        daemon.advance("61s")
    wait_until(lambda: sb.poll() is not None)
    status = sb.status()
    assert status.termination_reason.value == reason
    assert (status.exit_code, status.terminated_with_error) == (code, is_error)


@sdk(since="1.6")
@covers("Sandbox.logs.tail", "Sandbox.logs.fetch", evidence="sdk")
def test_logs_hold_the_main_processs_output_and_never_an_execs(create):
    before = datetime.now(UTC) - timedelta(minutes=1)
    create("echo", "of a neighbour").wait()
    sb = create("sh", "-c", "echo first; read x; echo second >&2")
    sh(sb, "echo of an exec")
    sb.stdin.write_eof()
    sb.stdin.drain()
    sb.wait()

    def lines(entries) -> list[tuple[str, str]]:
        return [(entry.source, entry.message.strip()) for entry in entries]

    first, second = ("stdout", "first"), ("stderr", "second")
    assert lines(sb.logs.tail()) == lines(sb.logs.fetch(since=before)) == [first, second]
    assert lines(sb.logs.tail(1)) == lines(sb.logs.tail(source="stderr")) == [second]
    assert lines(sb.logs.fetch(since=before, search_text="firs")) == [first]


@sdk(since="1.7")
@covers("Sandbox.events.tail", "Sandbox.events.fetch", evidence="sdk")
def test_events_count_each_execs_bytes(sb):
    done = sb.exec("sh", "-c", "cat; echo error >&2; exit 3")
    done.stdin.write("four")
    done.stdin.write_eof()
    done.stdin.drain()
    done.stdout.read(), done.stderr.read(), done.wait()
    sb.exec("sleep", "600")
    wait_until(lambda: all(event.started_at for event in sb.events.fetch()), "the start")

    first, second = sb.events.fetch(event_type="exec")
    assert (first.exit_code, first.bytes_in, first.bytes_stdout, first.bytes_stderr) == (3, 4, 4, 6)
    assert first.received_at <= first.started_at <= first.finished_at <= second.received_at
    assert (second.command, second.exit_code, second.finished_at) == ("sleep 600", None, None)
    assert list(sb.events.tail(1)) == list(sb.events.tail(event_state="in_progress")) == [second]
    assert list(sb.events.fetch(event_state="completed")) == [first]
    assert list(sb.events.fetch(event_type="tcp")) == []


@sdk(since="1.7")
@covers("Sandbox._experimental_stats", evidence="sdk")
def test_stats_come_from_real_measurements(sb):
    sb.exec("sh", "-c", "dd if=/dev/zero bs=100M count=1 | sleep 600")

    def peak_gib() -> float:
        memory = sb._experimental_stats().percentile_stats.get("Memory Usage (GiB)")
        return max(point.value for point in memory.percentiles) if memory else 0

    wait_until(lambda: 0.09 < peak_gib() < 0.2)
    stats = sb._experimental_stats()
    cpu = stats.percentile_stats["CPU Usage (cores)"]
    assert len(cpu.percentiles) == 3
    assert stats.duration > timedelta(0) and stats.cost is None

    long_ago = datetime.now(UTC) - timedelta(hours=2)
    earlier = sb._experimental_stats(since=long_ago, until=long_ago + timedelta(hours=1))
    assert earlier.percentile_stats == {}

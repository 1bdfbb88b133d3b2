"""`sandlot clock advance`."""

import time

import pytest

from support import sh


def test_a_lifetime_of_24_hours_ends_at_its_deadline_and_no_sooner(daemon):
    sb = daemon.create(timeout=86400)
    daemon.advance("23h 55m")
    assert sb.poll() is None
    daemon.advance("5m")
    assert (sb.poll(), sb.status().termination_reason_name) == (124, "timeout")


def test_one_move_fires_deadlines_of_every_kind_in_order(daemon, load):
    load('match = { name = "doomed" }\nterminate = "preempted"\nafter = "3h"')
    old = daemon.create(timeout=4 * 3600)
    doomed = daemon.create(timeout=5 * 3600, name="doomed")
    idle = daemon.create(timeout=5 * 3600, idle_timeout=3600)
    busy = daemon.create(timeout=5 * 3600, idle_timeout=3600)
    spared = daemon.create(timeout=7 * 3600)
    # It is idle only once the timeout has ended its command.
    sleep = busy.exec("sleep", "600", timeout=3600)
    daemon.advance("6h")

    accounts = [daemon.explain(sb) for sb in (idle, busy, doomed, old)]
    reasons = [account["termination_reason"] for account in accounts]
    assert reasons == ["idle_timeout", "idle_timeout", "preempted", "timeout"]
    assert accounts == sorted(accounts, key=lambda account: account["ended_at"])
    assert (sleep.wait(), accounts[1]["execs"][0]["timed_out"]) == (137, True)
    assert spared.poll() is None


def test_a_lifetime_counts_from_a_delayed_start(daemon, load):
    load('delay_start = "1h"')
    sb = daemon.create(timeout=3600)
    daemon.advance("110m")
    assert sb.status().state_name == "ready"
    daemon.advance("10m")
    assert sb.poll() == 124


def test_programs_and_later_sandboxes_are_not_affected(daemon):
    daemon.advance("30d")
    sb = daemon.create()
    assert abs(int(sh(sb, "date +%s").out) - time.time()) < 3600
    assert sb.poll() is None


@pytest.mark.parametrize(
    ("duration", "complaint"),
    [("90", "with its unit"), ("-1h", "with its unit"), ("soon", "90s"), ("11y", "10 years")],
)
def test_a_bad_duration_is_refused(daemon, duration, complaint):
    result = daemon.cli("clock", "advance", duration, check=False)
    assert result.code != 0 and complaint in result.err

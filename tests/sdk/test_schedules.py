"""`Cron` and `Period`, on the movable clock."""

from datetime import UTC, datetime, timedelta

import modal
import pytest
from modal.exception import InvalidError

from support import covers, sdk, unique

pytestmark = sdk(since="1.4.3")


def app_that_counts(schedule):
    """Each run of its function puts an item in the queue."""
    name = unique()
    app = modal.App(name)

    @app.function(serialized=True, schedule=schedule, scaledown_window=1200)
    def tick():
        modal.Queue.from_name(name).put(None, partition_ttl=7 * 86_400)

    return app, modal.Queue.from_name(name, create_if_missing=True).hydrate()


@pytest.mark.slow
@covers("Cron", evidence="sdk docs")
def test_a_nightly_job_has_run_when_the_clock_has_moved_a_day(python_host):
    daemon = python_host.serve("--fresh")
    # Half a day from now, so that the time which the test itself takes adds no run.
    hour = (datetime.now(UTC) + timedelta(hours=12 + 5.5)).hour
    app, runs = app_that_counts(modal.Cron(f"5 {hour} * * *", timezone="Asia/Kolkata"))
    app.deploy()
    for days in (1, 2):
        daemon.advance("24h")
        assert runs.len() == days
    daemon.stop()


@pytest.mark.slow
@covers("Period", evidence="sdk docs")
def test_a_period_counts_from_the_deployment_and_ends_with_it(python_host):
    daemon = python_host.serve("--fresh")
    app, runs = app_that_counts(modal.Period(minutes=10))
    with app.run():
        daemon.advance("25m")
    app.deploy()
    for move, total in [("7m", 0), ("28m", 3)]:
        daemon.advance(move)
        assert runs.len() == total
    app.deploy()
    for move, total in [("7m", 3), ("4m", 4)]:
        daemon.advance(move)
        assert runs.len() == total
    daemon.modal("app", "stop", "--yes", app.name)
    daemon.advance("1h")
    assert runs.len() == 4
    daemon.stop()


@pytest.mark.parametrize(
    ("schedule", "cause"),
    [
        (modal.Cron("0 25 * * *"), "five fields"),
        (modal.Cron("0 4 * * *", timezone="Mars/Olympus"), "time zone"),
        (modal.Period(), "between"),
    ],
    ids=["pattern", "zone", "period"],
)
def test_a_schedule_that_can_never_be_due_fails_the_deploy(python_daemon, schedule, cause):
    with pytest.raises(InvalidError, match=cause):
        app_that_counts(schedule)[0].deploy()

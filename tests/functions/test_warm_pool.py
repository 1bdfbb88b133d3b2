"""examples/warm_pool.py, with no network."""

import json

import modal
import pytest

from support import REPO, wait_until
from support.functions import fetch, fetch_dependencies


def is_idle(function) -> bool:
    stats = function.get_current_stats()
    return stats.backlog == stats.num_running_inputs == 0


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_pool_hands_out_healthy_sandboxes_through_expiry_and_preemption(
    python_host, shared_python_daemon
):
    fetch_dependencies(shared_python_daemon)
    daemon = python_host.serve("--fresh", "--offline")
    daemon.modal("deploy", REPO / "examples/warm_pool.py")
    url = modal.Function.from_name("warm-pool", "claim").get_web_url()
    maintain = modal.Function.from_name("warm-pool", "maintain")
    pool = modal.Queue.from_name("warm-pool")

    def waiting():
        wait_until(lambda: pool.len() == 2, "a full pool")
        return [entry["id"] for entry in pool.iterate()]

    def claim():
        claimed = json.load(fetch(daemon, url))
        assert claimed["warm"] and fetch(daemon, claimed["url"]).status == 200
        return claimed["id"]

    def pass_rounds(count: int) -> None:
        """A move of the clock waits only so long for a round, and would then time it out."""
        for _ in range(count):
            daemon.advance("5m")
            wait_until(lambda: is_idle(maintain), "the round to end")

    pass_rounds(1)
    preempted, healthy = waiting()
    daemon.cli("kill", preempted, "--reason", "preempted")
    assert claim() == healthy

    old = waiting()
    pass_rounds(3)
    assert waiting() == old
    pass_rounds(1)
    new = waiting()
    assert not set(old) & set(new)
    wait_until(lambda: all(daemon.explain(each)["ended_at"] for each in old))
    assert {daemon.explain(each)["termination_reason"] for each in old} == {"user_terminated"}
    assert claim() == new[0]
    daemon.stop()

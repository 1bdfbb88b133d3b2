"""examples/warm_pool.py, with no network."""

import json

import modal
import pytest

from support import REPO, wait_until
from support.functions import fetch, running


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_pool_hands_out_healthy_sandboxes_through_expiry_and_preemption(
    python_host, shared_python_daemon
):
    # The first function of a home needs the network, for the packages that the SDK imports.
    with running(shared_python_daemon, "sample_functions"):
        pass
    daemon = python_host.serve("--fresh", "--offline")
    daemon.modal("deploy", REPO / "examples/warm_pool.py")
    url = modal.Function.from_name("warm-pool", "claim").get_web_url()
    pool = modal.Queue.from_name("warm-pool")

    def waiting():
        wait_until(lambda: pool.len() == 2, "a full pool")
        return [entry["id"] for entry in pool.iterate()]

    def claim():
        claimed = json.load(fetch(daemon, url))
        assert claimed["warm"] and fetch(daemon, claimed["url"]).status == 200
        return claimed["id"]

    daemon.advance("5m")
    preempted, healthy = waiting()
    daemon.cli("kill", preempted, "--reason", "preempted")
    assert claim() == healthy

    old = waiting()
    daemon.advance("15m")
    assert waiting() == old
    daemon.advance("5m")
    new = waiting()
    assert not set(old) & set(new)
    wait_until(lambda: all(daemon.explain(each)["ended_at"] for each in old))
    assert {daemon.explain(each)["termination_reason"] for each in old} == {"user_terminated"}
    assert claim() == new[0]
    daemon.stop()

"""The daemon is killed at seeded moments of its work. `make soak` raises SOAK_KILLS."""

import itertools
import json
import math
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import modal
import pytest

from support import (
    BUSYBOX,
    available_identities,
    processes_with,
    sh,
    unique,
    usage,
    wait_until,
)

WORKLOAD = Path(__file__).with_name("workload.py")
ACTIVITIES = ["create", "exec", "build", "snapshot", "commit"]
KILLS = math.ceil(int(os.environ.get("SOAK_KILLS", 15)) / len(available_identities()))
SEED = os.environ.get("SOAK_SEED", "1")
# Several rounds of the slowest activity.
WINDOW_SECONDS = 0.4


def crash(daemon, activity: str, delay: float) -> list[dict]:
    """Kills the daemon in mid-work, sees its processes go, and returns what it acknowledged."""
    word, facts = unique("crash"), []
    command = [sys.executable, WORKLOAD, activity, BUSYBOX, word]
    with subprocess.Popen(command, env=daemon.env, stdout=subprocess.PIPE) as client:
        try:
            while not (facts and facts[-1].get("is_under_way")):
                line = client.stdout.readline()
                assert line, f"the workload failed:\n{daemon.log()}"
                facts.append(json.loads(line))
            time.sleep(delay)
            assert client.poll() is None, f"the workload failed:\n{daemon.log()}"
            # Stopped, it starts nothing more, so the list is complete.
            daemon.process.send_signal(signal.SIGSTOP)
            started = usage.descendants(daemon.pid)
            daemon.kill()
        finally:
            client.kill()
        facts += map(json.loads, client.stdout)
    assert started
    wait_until(lambda: not any(map(usage.is_running, started)), "the daemon's processes to end")
    wait_until(lambda: not processes_with(word), "the sandboxes' processes to end")
    return facts


def check(daemon, fact: dict) -> None:
    match fact:
        case {"kind": "sandbox", "id": sandbox_id}:
            record = daemon.explain(sandbox_id)
            assert record["termination_reason"] == "platform_error"
        case {"kind": "secret", "name": name}:
            secrets = [modal.Secret.from_name(name)]
            assert output(daemon, "echo $VALUE", secrets=secrets) == f"{name}\n"
        case {"kind": "image", "id": image_id, "text": text}:
            script, image = "cat /made; tail -1 /filler", modal.Image.from_id(image_id)
            assert output(daemon, script, image=image) == f"{text}\n100000\n"
        case {"kind": "file", "path": path, "text": text}:
            stored = b"".join(modal.Volume.from_name("crashes").read_file(path))
            assert stored == f"{text}\n".encode()
        case _:
            raise AssertionError(f"nothing checks {fact}")


def output(daemon, script: str, **options) -> str:
    sandbox = daemon.create("sh", "-c", script, **options)
    sandbox.wait()
    return sandbox.stdout.read()


def start(host):
    """A new daemon on the home, and its id."""
    before = usage.daemon_ids(host.home)
    daemon = host.serve()
    (daemon_id,) = usage.daemon_ids(host.home) - before
    return daemon, daemon_id


@pytest.mark.slow
@pytest.mark.timeout(300 + 60 * KILLS)
def test_a_killed_daemon_leaves_nothing_behind_and_loses_nothing(new_host, identity):
    host, moments = new_host(identity), random.Random(f"{SEED} {identity}")
    bystander, bystander_id = start(host)
    neighbour = bystander.create(memory=(64, 128), timeout=86400)
    sh(neighbour, "echo mine > /kept")
    neighbours_cgroups = usage.cgroups(bystander_id)
    assert neighbours_cgroups

    lasting = []
    daemon, daemon_id = start(host)
    for activity in itertools.islice(itertools.cycle(ACTIVITIES), KILLS):
        delay = moments.uniform(0, WINDOW_SECONDS)
        print(f"killing {daemon_id} after {delay:.3f} s of {activity}")
        facts, dead = crash(daemon, activity, delay), daemon_id
        assert usage.cgroups(dead)

        daemon, daemon_id = start(host)
        living = {bystander_id, daemon_id}
        wait_until(lambda living=living: usage.daemon_ids(host.home) == living, "the clearing up")
        assert usage.cgroups(dead) == []
        assert [line for line in usage.mounts(daemon.pid, host.home) if dead in line] == []
        for fact in facts:
            check(daemon, fact)
        lasting += [fact for fact in facts if fact["kind"] != "sandbox"]

        assert sh(neighbour, "cat /kept").out == "mine\n"
        assert usage.cgroups(bystander_id) == neighbours_cgroups

    # A later crash, or the clearing up after it, must not have taken an earlier write.
    for fact in lasting:
        check(daemon, fact)

"""The daemon is killed, or the power is cut, at seeded moments of its work.

`make soak` raises SOAK_KILLS and SOAK_CUTS.
"""

import itertools
import json
import math
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import modal
import pytest

from support import (
    BUSYBOX,
    Identity,
    available_identities,
    processes_with,
    sh,
    unique,
    usage,
    wait_until,
)
from support.disk import LoopDisk
from support.false_python import BASE, import_base
from support.warm import warm_python

WORKLOAD = Path(__file__).with_name("workload.py")
ACTIVITIES = ["create", "exec", "build", "snapshot", "commit", "enqueue", "keep"]
DURABLE_ACTIVITIES = ["commit", "create", "publish", "deploy", "build"]
CUTS = int(os.environ.get("SOAK_CUTS", 5))
KILLS = math.ceil(int(os.environ.get("SOAK_KILLS", 15)) / len(available_identities()))
SEED = os.environ.get("SOAK_SEED", "1")
# A crash comes within this many rounds of an activity.
WINDOW_ROUNDS = 1.5
# How many of the earlier writes are read again at the end.
SECOND_LOOKS = 300


def crash(daemon, activity: str, rounds: float) -> list[dict]:
    """Kills the daemon in mid-work, sees its processes go, and returns what it acknowledged."""
    word, facts = unique("crash"), []
    command = [*warm_python(), WORKLOAD, activity, BUSYBOX, BASE, daemon.home, word]
    with subprocess.Popen(command, env=daemon.env, stdout=subprocess.PIPE) as client:
        try:
            while not (facts and "round_seconds" in facts[-1]):
                line = client.stdout.readline()
                assert line, f"the workload failed:\n{daemon.log()}"
                facts.append(json.loads(line))
            time.sleep(rounds * facts[-1]["round_seconds"])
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
        case {"kind": "build", "steps": steps, "text": text}:
            image = modal.Image.from_registry(BUSYBOX).run_commands(*steps)
            check(
                daemon, {"kind": "image", "id": image.build(daemon.app()).object_id, "text": text}
            )
        case {"kind": "published", "name": name}:
            image_id = modal.Image.from_name(name).build(daemon.app()).object_id
            check(daemon, {"kind": "image", "id": image_id, "text": name})
        case {"kind": "deployed", "name": name, "mark": mark}:
            assert modal.App.lookup(name).get_tags() == {"name": name}
            # In place of Python, its image has a script that tells what it finds, and fails.
            with pytest.raises(modal.exception.RemoteError) as failure:
                modal.Function.from_name(name, "look").remote()
            assert f"found built-{name} local-{name} {mark}" in str(failure.value)
        case {"kind": "failed", "id": sandbox_id, "text": text, "is_kept": is_kept}:
            assert not is_kept or text in daemon.cli("logs", sandbox_id).out.splitlines()
            script = "cat /made; tail -1 /filler"
            shown = daemon.cli("shell", sandbox_id, "--", "sh", "-c", script, check=False)
            is_refused = not is_kept and "its files are gone" in shown.err
            assert shown.out == ("" if is_refused else f"{text}\n100000\n"), shown.err
        case {"kind": "collections", "name": name}:
            assert modal.Dict.from_name("crashes")[name] == name
            assert list(modal.Queue.from_name("crashes").iterate(partition=name)) == ["left"]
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
    # Each mode goes on where the last one stopped, so that a few kills reach every activity.
    first = available_identities().index(identity) * KILLS % len(ACTIVITIES)
    kill_again_and_again(new_host(identity), ACTIVITIES[first:] + ACTIVITIES[:first], KILLS)


@pytest.mark.slow
@pytest.mark.timeout(300 + 60 * KILLS)
@pytest.mark.parametrize("runtime", ["gvisor", "nested"])
def test_the_same_holds_on_the_other_runtimes(new_host, runtime):
    with_range = [mode for mode in available_identities() if mode != Identity.SINGLE]
    # A user's daemon has the harder time with the cgroups that a nested container leaves.
    host = new_host(with_range[-1] if runtime == "nested" else None)
    if runtime == "gvisor":
        host.use_gvisor()
        activities = ["create", "exec", "snapshot", "commit", "keep"]
    else:
        host.env["SANDLOT_ALLOW_NESTING"] = "1"
        activities = ["nest"]
    kill_again_and_again(host, activities, max(2, len(activities), KILLS // 20))


# Only `make soak` has the time.
test_the_same_holds_on_the_other_runtimes.__test__ = "SOAK_KILLS" in os.environ


def kill_again_and_again(host, activities: list[str], kills: int) -> None:
    moments = random.Random(f"{SEED} {host.identity}")
    bystander, bystander_id = start(host)
    neighbour = bystander.create(memory=(64, 128), timeout=86400)
    sh(neighbour, "echo mine > /kept")
    neighbours_cgroups = usage.cgroups(bystander_id)
    assert neighbours_cgroups

    lasting = []
    daemon, daemon_id = start(host)
    for activity in itertools.islice(itertools.cycle(activities), kills):
        rounds = moments.uniform(0, WINDOW_ROUNDS)
        print(f"killing {daemon_id} after {rounds:.2f} rounds of {activity}")
        facts = [fact for fact in crash(daemon, activity, rounds) if fact["kind"] != "build"]
        dead = daemon_id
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
    for fact in moments.sample(lasting, min(len(lasting), SECOND_LOOKS)):
        check(daemon, fact)


# Only root can mount a loop device.
if available_identities() == list(Identity):

    @pytest.mark.slow
    @pytest.mark.timeout(300 + 60 * CUTS)
    def test_what_was_acknowledged_survives_a_power_cut(new_host):
        moments, lasting = random.Random(SEED), []
        with LoopDisk(new_host(busybox=False).folder, "1G") as disk:
            host = new_host(home=disk.path / "home")
            import_base(host)
            disk.sync()
            daemon = host.serve()
            for activity in itertools.islice(itertools.cycle(DURABLE_ACTIVITIES), CUTS):
                rounds, with_names = moments.uniform(0, WINDOW_ROUNDS), moments.random() < 0.5
                print(f"cutting after {rounds:.2f} rounds of {activity}, {with_names=}")
                facts = crash(daemon, activity, rounds)
                if with_names:
                    disk.commit_journal()
                disk.cut_power()
                daemon = host.serve()
                # Records and the build cache may be lost, but then a build must run again.
                facts = [fact for fact in facts if fact["kind"] not in ("sandbox", "image")]
                for fact in facts:
                    check(daemon, fact)
                lasting += facts
            for fact in lasting:
                check(daemon, fact)
            daemon.stop()

"""Volumes on the disk: across restarts, crashes, daemons and identities."""

import filecmp
import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import modal
import pytest
from modal.exception import ConflictError, Error, NotFoundError

from support import Identity, available_identities, sh, wait_until
from support.volumes import (
    new_volume,
    paths,
    texts,
    upload,
    without_background_commits,
    write_gibibyte,
)
from support.wire import control

MIB = 1 << 20


def stored(host, pattern: str = "*") -> list[Path]:
    return list((host.home / "volumes").glob(pattern))


def test_a_volume_outlives_its_daemon_and_deleting_it_frees_the_disk(new_host, identity):
    host = new_host(identity)
    daemon = host.serve()
    sb = daemon.create(volumes={"/v": new_volume(name="kept")})
    sh(sb, "mkdir /v/a; echo -n 1 > /v/a/file; chown -R 1000 /v/a")
    with modal.Volume.ephemeral() as ephemeral:
        upload(ephemeral, {"file": ""})
    daemon.stop()
    assert len(stored(host)) == 1

    daemon = host.serve()
    assert texts(modal.Volume.from_name("kept")) == {"a/file": "1"}
    modal.Volume.objects.delete("kept")
    wait_until(lambda: not stored(host))
    daemon.stop()
    assert not list(host.home.glob("daemons/*"))


def test_a_fresh_daemon_neither_sees_nor_leaves_volumes(new_host, identity):
    host = new_host(identity)
    lasting = host.serve()
    upload(new_volume(name="data"), {"lasting": ""})
    fresh = host.serve("--fresh")
    fresh.create("touch", "/v/fresh", volumes={"/v": new_volume(name="data")}).wait()
    assert paths(modal.Volume.from_name("data")) == ["fresh"]
    fresh.stop()
    lasting.use()
    assert paths(modal.Volume.from_name("data")) == ["lasting"]
    assert (len(stored(host)), len(list(host.home.glob("daemons/*")))) == (1, 1)


def test_old_generations_go_once_no_sandbox_of_any_daemon_holds_them(host):
    holder = host.serve()
    upload(new_volume(name="data"), {"file": "first"})
    sb = holder.create(volumes={"/v": modal.Volume.from_name("data")})
    writer = host.serve()
    for number in range(5):
        upload(modal.Volume.from_name("data"), {"file": str(number)}, force=True)
    writer.stop()
    assert len(stored(host, "*/layers/*")) == 2

    holder.use()
    sb = modal.Sandbox.from_id(sb.object_id)
    assert sh(sb, "cat /v/file").out == "first"
    sb.reload_volumes()
    assert sh(sb, "cat /v/file").out == "4"
    holder.stop()
    assert len(stored(host, "*/layers/*")) == len(stored(host, "*/generations/*")) == 1


def test_two_daemons_commit_to_one_volume_at_once(host):
    script = """
        import io, modal
        volume = modal.Volume.from_name("data", create_if_missing=True)
        for number in range(30):
            with volume.batch_upload() as batch:
                batch.put_file(io.BytesIO(b"x"), f"shared/{}-{{number}}")
    """
    daemons = [host.serve(), host.serve()]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda index: daemons[index].python(script.format(index)), range(2)))
    expected = {f"shared/{index}-{number}": "x" for index in range(2) for number in range(30)}
    assert texts(modal.Volume.from_name("data")) == expected


def test_a_newer_format_is_refused_and_left_alone(host):
    daemon = host.serve()
    upload(new_volume(name="data"), {"file": "1"})
    daemon.stop()
    [head] = stored(host, "*/head")
    original = head.read_text()
    head.write_text(json.dumps({"format": 99}))

    daemon = host.serve()
    volume = modal.Volume.from_name("data")
    for attempt in (lambda: paths(volume), lambda: upload(volume, {"new": ""})):
        with pytest.raises(Error, match=r"format version 99.*upgrade sandlot"):
            attempt()
    wait_until(lambda: "format version 99" in daemon.log(), "the first tidying")
    head.write_text(original)
    assert texts(volume) == {"file": "1"}


# Only root can give an account ids and take them away.
if available_identities() == list(Identity):

    def test_a_user_who_gains_subordinate_ids_keeps_their_volumes(new_host):
        host = new_host(Identity.SUBORDINATE)
        ranges = (host.folder / "subuid").read_text()
        (host.folder / "subuid").write_text("")
        daemon = host.serve()
        upload(new_volume(name="data"), {"a/file": "1"})
        daemon.stop()

        (host.folder / "subuid").write_text(ranges)
        daemon = host.serve()
        sb = daemon.create(volumes={"/v": modal.Volume.from_name("data")})
        assert sh(sb, "echo -n 2 >> /v/a/file; stat -c %U /v/a/file").out == "root\n"
        sb.reload_volumes()
        assert texts(modal.Volume.from_name("data")) == {"a/file": "12"}
        daemon.stop()

        (host.folder / "subuid").write_text("")
        host.serve()
        with pytest.raises(ConflictError, match="same subordinate ids"):
            paths(modal.Volume.from_name("data"))


def test_a_dead_daemons_ephemeral_volume_is_cleared_and_a_living_ones_is_not(host):
    ids = []
    for _ in range(2):
        daemon = host.serve()
        with modal.Volume.ephemeral() as volume:
            upload(volume, {"file": ""})
        ids.append(volume.object_id)
    daemon.kill()
    host.serve()
    wait_until(lambda: [folder.name for folder in stored(host)] == ids[:1])
    with pytest.raises(NotFoundError):
        modal.Volume.from_id(ids[1]).hydrate()


@pytest.mark.parametrize("kills", [4, pytest.param(30, marks=pytest.mark.slow)])
@pytest.mark.timeout(600)
def test_a_commit_is_whole_or_absent_whenever_the_daemon_is_killed(host, kills):
    """Each commit replaces 100 files by others that bear its number."""
    rng, possible, outcomes = random.Random(kills), {}, []
    write = "cd /v; rm -f *; for n in $(seq 100); do echo {0} > {0}-$n; done"

    def state(number: int) -> list[str]:
        return sorted(f"{number}-{n}:{number}" for n in range(1, 101))

    for number in range(0, 2 * kills + 1, 2):
        daemon = host.serve()
        sb, task_id = without_background_commits(daemon, new_volume(name="data"))
        if possible:
            found = sorted(sh(sb, "cd /v; grep . *").out.split())
            assert found in possible.values()
            outcomes += [outcome for outcome in possible if possible[outcome] == found]
        if len(outcomes) == kills:
            break
        reload = partial(control, daemon, "ContainerReloadVolumes", task_id=task_id)
        sh(sb, write.format(number))
        began = time.monotonic()
        reload()
        duration = time.monotonic() - began

        sh(sb, write.format(number + 1))
        with ThreadPoolExecutor() as pool:
            reloading = pool.submit(reload)
            time.sleep(rng.uniform(0, 1.2 * duration))
            daemon.kill()
        possible = {"whole": state(number + 1)}
        if reloading.exception():
            possible["absent"] = state(number)

    print(Counter(outcomes))
    wait_until(lambda: len(list(host.home.glob("daemons/*"))) == 1, "the dead daemons' files to go")
    [head] = stored(host, "*/head")
    needed = {layer["name"] for layer in json.loads(head.read_text())["layers"]}
    wait_until(lambda: {layer.name for layer in stored(host, "*/layers/*")} == needed)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("version", [1, 2])
def test_a_file_of_1_gib_goes_into_a_volume_and_out_again(host, version):
    daemon, volume = host.serve(), new_volume(version)
    sent, received = host.folder / "sent", host.folder / "received"
    write_gibibyte(sent)

    before = daemon.peak_memory()
    with volume.batch_upload() as batch:
        batch.put_file(sent, "file")
    daemon.create("mv", "/v/file", "/v/moved", volumes={"/v": volume}).wait()
    with received.open("wb") as file:
        volume.read_file_into_fileobj("moved", file)
    growth = daemon.peak_memory() - before
    print(f"the daemon grew by {growth / MIB:.1f} MiB")
    assert filecmp.cmp(sent, received, shallow=False)
    assert growth < 64 * MIB

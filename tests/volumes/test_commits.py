"""What a commit carries over, and what it costs."""

import random

import modal
import pytest
from modal.exception import ConflictError, InvalidError

from support import Identity, sh, wait_until
from support.volumes import new_volume, paths, read, texts, upload

DESCRIBE = """cd /v; find . -mindepth 1 | sort | xargs -r stat -c '%N %F %a %u'
    find . -type f | sort | xargs -r head -v -c 1000000"""


def busy_sandbox(daemon, volume):
    """Its reloads commit and then fail, so that it keeps its mount and all of its own writes."""
    sb = daemon.create("sh", "-c", "cd /v; touch /ready; exec sleep 600", volumes={"/v": volume})
    sh(sb, "until [ -e /ready ]; do sleep 0.01; done")
    return sb


def commit(sb) -> None:
    with pytest.raises(ConflictError, match="open files"):
        sb.reload_volumes()


def end(sb) -> None:
    sb.terminate()
    sb.wait(raise_on_termination=False)


def random_step(rng: random.Random) -> str:
    a, b = ("/".join(rng.choices("abc", k=rng.randint(1, 3))) for _ in range(2))
    return rng.choice(
        [
            *[f"mkdir -p $(dirname {a}); echo {rng.random()} > {a}"] * 3,
            f"echo more >> {a}",
            f"mkdir -p {a}",
            f"rm -rf {a}",
            f"rm -rf {a}; mkdir {a}",
            f"mv {a} {b}",
            f"ln -s /nowhere/at/all {a}",
            f"[ -L {a} ] || chmod {rng.choice(['700', '751'])} {a}",
        ]
    )


@pytest.mark.parametrize("seed", range(3))
def test_after_any_changes_a_new_mount_shows_what_the_writer_saw(daemon, seed):
    rng, volume = random.Random(seed), new_volume()
    # With these, the newer layers are not always merged into the oldest.
    upload(volume, {f"ballast/{number}": "" for number in range(40 * seed)} | {"a/a/a": ""})
    for _ in range(3):
        writer = busy_sandbox(daemon, volume)
        for finish in (commit, commit, commit, end):
            steps = "\n".join(random_step(rng) for _ in range(12))
            expected = sh(writer, f"cd /v\n{steps}\n{DESCRIBE}").out
            finish(writer)
            reader = daemon.create(volumes={"/v": volume})
            assert sh(reader, DESCRIBE).out == expected, steps


@pytest.mark.parametrize("finish", [commit, end])
def test_kinds_owners_modes_and_times_are_kept(identity_daemon, finish):
    volume = new_volume(2)
    upload(volume, {"uploaded/file": "1"})
    writer = busy_sandbox(identity_daemon, volume)
    sh(
        writer,
        """set -e; cd /v; echo 2 >> uploaded/file
        mkdir private; echo 3 > private/file; chown -R 1000:1000 private
        chmod 0 private/file private
        ln -s target link; mkfifo fifo; echo 4 > first; ln first second
        truncate -s 1G sparse; touch -d 2001-02-03 first; touch "$(printf 'not\\377utf8')" """,
    )
    describe = "cd /v; stat -c '%n %F %a %u:%g %Y' * */*; [ first -ef second ]; du -k sparse"
    expected = sh(writer, f"set -e; {describe}", text=False).out
    finish(writer)
    reader = identity_daemon.create(volumes={"/v": volume})
    assert sh(reader, f"set -e; {describe}", text=False).out == expected
    assert (b" 1000:1000 " in expected) == (identity_daemon.identity != Identity.SINGLE)
    assert (read(volume, "private/file"), read(volume, "uploaded/file")) == (b"3\n", b"12\n")
    kinds = {entry.path: entry.type.name for entry in volume.listdir("/")}
    assert (kinds["link"], kinds["fifo"], kinds["not\ufffdutf8"]) == ("SYMLINK", "FIFO", "FILE")
    modal.Volume.objects.delete(volume.name)


def test_removing_a_folder_spares_what_others_have_put_there(daemon):
    volume = new_volume()
    upload(volume, {"shared/old": "", "alone/old": ""})
    sb = daemon.create(volumes={"/v": volume})
    upload(volume, {"shared/new": ""})
    sh(sb, "rm -r /v/shared /v/alone")
    end(sb)
    assert paths(volume) == ["shared", "shared/new"]


def test_a_file_of_another_user_is_not_committed_twice(identity_daemon):
    volume = new_volume()
    sb = busy_sandbox(identity_daemon, volume)
    sh(sb, "echo -n first > /v/file; chown 1000 /v/file")
    commit(sb)
    upload(volume, {"file": "second"}, force=True)
    end(sb)
    assert texts(volume) == {"file": "second"}


def test_a_store_to_a_mapped_file_after_a_commit_is_not_lost(python_daemon):
    volume = new_volume()
    script = """if True:
        import mmap, sys
        with open("/v/file", "w+b") as file:
            file.truncate(3)
            mapped = mmap.mmap(file.fileno(), 3)
        mapped[:] = b"old"
        sys.stdin.read()
        mapped[:] = b"new"
    """
    image = modal.Image.debian_slim()
    sb = python_daemon.create("python", "-c", script, image=image, volumes={"/v": volume})
    wait_until(lambda: texts(volume) == {"file": "old"})
    sb.stdin.write_eof()
    sb.stdin.drain()
    sb.wait()
    assert texts(volume) == {"file": "new"}


def test_many_writers_at_once_lose_nothing(daemon):
    volume = new_volume()
    script = "mkdir -p /v/out; echo -n $0 > /v/out/$0"
    writers = [daemon.create("sh", "-c", script, str(n), volumes={"/v": volume}) for n in range(20)]
    for writer in writers:
        writer.wait()
    assert texts(volume) == {f"out/{n}": str(n) for n in range(20)}


def test_a_commit_touches_only_what_changed(daemon):
    volume = new_volume()
    fill = "cd /v; mkdir many; cd many; seq 3000 | xargs touch"
    daemon.create("sh", "-c", fill, volumes={"/v": volume}).wait()
    folder = daemon.home / "volumes" / volume.object_id

    def stored() -> set:
        return set(folder.glob("layers/*/many/*"))

    wait_until(lambda: len(list(folder.glob("layers/*"))) == 1)
    before = stored()
    daemon.create("sh", "-c", "echo 1 > /v/many/1; rm /v/many/2", volumes={"/v": volume}).wait()
    assert len(before) == 3000
    assert before < stored()
    assert sorted(path.name for path in stored() - before) == ["1", "2"]


def test_the_daemon_follows_no_link_that_a_sandbox_made(host):
    daemon, outside = host.serve(), host.write("outside/file", "of the host").parent
    outside.chmod(0o777)
    volume = new_volume(2)
    upload(volume, {"folder/file": "old", "other/file": "other"})
    late = daemon.create(volumes={"/v": volume})
    late_in_folder = daemon.create(volumes={"/v": volume.with_mount_options(sub_path="sub/path")})
    links = f"cd /v; rm -r folder; ln -s {outside}/file link; ln -s other inner"
    links += f"; for name in folder sub out; do ln -s {outside} $name; done"
    daemon.create("sh", "-c", links, volumes={"/v": volume}).wait()

    for attempt in (
        lambda: read(volume, "link"),
        lambda: read(volume, "out/file"),
        lambda: read(volume, "inner/file"),
        lambda: volume.listdir("out/file"),
        lambda: volume.remove_file("out/file"),
        lambda: volume.copy_files(["out/file"], "copy"),
        lambda: volume.copy_files(["other/file"], "out/"),
        lambda: upload(volume, {"out/file": "new"}, force=True),
        lambda: daemon.create(volumes={"/v": volume.with_mount_options(sub_path="out")}),
    ):
        with pytest.raises(InvalidError, match="is a symbolic link"):
            attempt()
    assert paths(volume, "out") == ["out"]

    # Each of these writes to a place that has since become a link, and so replaces the link.
    sh(late, "rm /v/folder/file; echo -n late > /v/folder/new")
    sh(late_in_folder, "echo -n late > /v/new")
    end(late)
    end(late_in_folder)
    upload(volume, {"link": "uploaded"}, force=True)
    volume.remove_file("out", recursive=True)
    assert texts(volume) == {
        "folder/new": "late",
        "link": "uploaded",
        "other/file": "other",
        "sub/path/new": "late",
    }
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"file": "of the host"}


def test_what_lies_too_deep_is_left_out_with_a_warning(daemon):
    volume = new_volume()
    script = "cd /v; touch kept; for _ in $(seq 300); do mkdir d; cd d; done"
    daemon.create("sh", "-c", script, volumes={"/v": volume}).wait()
    assert paths(volume)[-2:] == ["/".join("d" * 256), "kept"]
    assert f"{volume.object_id} does not keep what lies more than 256 levels" in daemon.log()


def test_a_container_mounts_at_most_100_volumes(daemon):
    volumes = {f"/v/{number}": new_volume() for number in range(101)}
    with pytest.raises(InvalidError, match="at most 100 volumes"):
        daemon.create(volumes=volumes)
    volumes.popitem()
    assert sh(daemon.create(volumes=volumes), "ls /v | wc -l").out == "100\n"


def test_an_image_cannot_be_mounted_in_a_volumes_place(daemon):
    sb = daemon.create(volumes={"/v": new_volume()})
    with pytest.raises(InvalidError, match="A Volume is mounted at /v"):
        sb.mount_image("/v", sb.snapshot_directory("/etc"))

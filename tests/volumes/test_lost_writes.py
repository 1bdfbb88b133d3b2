"""Ways in which a commit could lose what this container wrote, or undo what another did."""

import modal
import pytest
from modal.exception import ConflictError

from support import sh
from support.volumes import new_volume, paths, texts, upload

SQL = """if True:
    import sqlite3, sys
    with sqlite3.connect("/v/db") as db:
        print(db.execute(sys.argv[1]).fetchall())
"""


def test_a_select_does_not_undo_the_row_that_another_sandbox_committed(python_daemon):
    options = {"image": modal.Image.debian_slim(), "volumes": {"/v": new_volume()}}

    def run(sb, statement: str) -> str:
        output = sb.exec("python", "-c", SQL, statement).stdout.read()
        sb.terminate(wait=True)
        return output

    run(python_daemon.create(**options), "CREATE TABLE rows (n)")
    reader = python_daemon.create(**options)
    run(python_daemon.create(**options), "INSERT INTO rows VALUES (1)")
    assert run(reader, "SELECT * FROM rows") == "[]\n"
    assert run(python_daemon.create(**options), "SELECT * FROM rows") == "[(1,)]\n"


@pytest.mark.parametrize(
    "no_change",
    [": >> d/f", "chmod 644 d/f", "chown 0 d/f", "mv d/f g; mv g d/f", "ln d/f g; rm g"],
)
def test_a_file_that_was_touched_and_not_changed_is_not_committed(daemon, no_change):
    volume = new_volume(2)
    upload(volume, {"d/f": "old"})
    over_a_write, over_a_removal = (daemon.create(volumes={"/v": volume}) for _ in range(2))
    upload(volume, {"d/f": "new"}, force=True)
    sh(over_a_write, f"set -e; cd /v; {no_change}")
    over_a_write.terminate(wait=True)
    assert texts(volume) == {"d/f": "new"}
    volume.remove_file("d", recursive=True)
    sh(over_a_removal, f"set -e; cd /v; {no_change}")
    over_a_removal.terminate(wait=True)
    assert paths(volume) == []


def test_a_write_that_keeps_the_size_and_the_time_is_committed(daemon):
    volume = new_volume()
    script = "echo -n {} > /v/f; touch -d 2001-02-03 /v/f"
    for text in ("old", "new"):
        daemon.create("sh", "-c", script.format(text), volumes={"/v": volume}).wait()
    assert texts(volume) == {"f": "new"}


@pytest.mark.parametrize("folder", ["/v", "/v/inner"])
def test_each_write_during_reloads_is_kept_or_fails(daemon, folder):
    volumes = {"/v": new_volume(), folder: new_volume()}
    sb = daemon.create(volumes=volumes)
    loop = f"for n in $(seq 1000); do true 2>&- > {folder}/$n && echo $n; usleep 500; done"
    writer = sb.exec("sh", "-c", loop)
    while writer.poll() is None:
        try:
            sb.reload_volumes()
        except ConflictError as error:
            assert "open files" in str(error)
    written = writer.stdout.read().split()
    sb.terminate(wait=True)
    assert written
    assert set(written) - set(paths(volumes[folder])) == set()

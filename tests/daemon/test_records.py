"""A sandbox that has ended leaves the daemon's memory, and its record answers for it."""

import sqlite3
from contextlib import closing

import modal
import pytest
from modal.exception import NotFoundError

from support import BUSYBOX, sh


@pytest.mark.slow
def test_unread_output_outlasts_hundreds_of_later_sandboxes(host):
    daemon = host.serve()
    brief, lengthy = daemon.create("sh", "-c", "echo hi; exit 3"), daemon.create("seq", "100000")
    brief.wait(), lengthy.wait()
    app, image = daemon.app(), modal.Image.from_registry(BUSYBOX).build(daemon.app())
    for _ in range(270):
        modal.Sandbox.create("true", app=app, image=image).wait()

    again = modal.Sandbox.from_id(brief.object_id)
    assert (again.poll(), again.stdout.read()) == (3, "hi\n")
    assert lengthy.stdout.read().split() == [str(n) for n in range(1, 100001)]


def test_another_daemon_finds_a_sandbox_only_once_it_has_ended(host):
    first = host.serve()
    sb = first.create(tags={"kind": "kept"})
    assert sh(sb, "echo up").out == "up\n"
    second = host.serve()
    with pytest.raises(NotFoundError, match="another sandlot daemon"):
        modal.Sandbox.from_id(sb.object_id).poll()

    first.stop()
    second.use()
    ended = modal.Sandbox.from_id(sb.object_id)
    assert (ended.poll(), ended.get_tags()) == (137, {"kind": "kept"})


def test_a_damaged_record_is_skipped_with_a_warning(host):
    daemon = host.serve()
    damaged, whole = daemon.create(), daemon.create()
    assert sh(damaged, "echo up").out == sh(whole, "echo up").out == "up\n"
    daemon.kill()
    with closing(sqlite3.connect(host.home / "state.db")) as db, db:
        db.execute("UPDATE records SET body = '{' WHERE id = ?", [damaged.object_id])

    warning = f"damaged record of {damaged.object_id}"
    alone = host.cli("ps", "--all")
    assert warning in alone.err
    successor = host.serve()
    served = successor.cli("ps", "--all")
    assert warning in successor.log()
    for listing in (alone, served):
        assert whole.object_id in listing.out and damaged.object_id not in listing.out


def test_a_home_of_a_newer_format_is_refused_and_left_alone(host):
    host.cli("run", "--", "true")
    with closing(sqlite3.connect(host.home / "state.db")) as db:
        assert db.execute("PRAGMA user_version").fetchone()[0] > 0
        db.execute("PRAGMA user_version = 9999")
    before = (host.home / "state.db").read_bytes()

    refused = host.cli("run", "--", "true", check=False)
    assert refused.code == 125 and "9999" in refused.err and "upgrade sandlot" in refused.err
    assert (host.home / "state.db").read_bytes() == before
    assert list((host.home / "daemons").iterdir()) == []

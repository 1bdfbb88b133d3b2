"""A sandbox that has ended leaves the daemon's memory, and its record answers for it."""

import json
import re
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import modal
import pytest
from modal.exception import NotFoundError

from support import BUSYBOX, sh, wait_until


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


def test_ps_goes_on_past_a_run_of_damaged_records_and_a_daemon_prunes_them(host):
    daemon = host.serve("--faults", host.write("f.toml", '[[rule]]\nterminate = "start_failed"'))
    oldest, *_ = [daemon.create().object_id for _ in range(70)]
    daemon.stop()
    with closing(sqlite3.connect(host.home / "state.db")) as db, db:
        db.execute("UPDATE records SET body = '{', ended = 0 WHERE id != ?", [oldest])
    assert oldest in host.cli("ps", "--all").out
    successor = host.serve()
    wait_until(lambda: "dropping the damaged record" in successor.log(), "the pruning")
    successor.stop()
    assert host.cli("ps", "--all").err == ""


def test_the_downtime_of_a_killed_daemon_is_no_part_of_a_sandboxs_duration(host):
    daemon = host.serve()
    sb = daemon.create()
    sh(sb, "true")
    daemon.kill()
    killed_at = time.time()
    assert json.loads(host.cli("explain", "--json").out)["ended_at"] < killed_at


@pytest.mark.slow
def test_a_save_writes_only_what_is_new(host):
    def written() -> int:
        return int(re.search(r"wchar: (\d+)", Path(f"/proc/{daemon.pid}/io").read_text())[1])

    daemon = host.serve()
    sb = daemon.create()
    for _ in range(300):
        sb.exec("true", "x" * 16_000).wait()
    daemon.cli("logs", sb.object_id, "--exec", 1)
    before = written()
    for _ in range(6):
        sb.exec("true").wait()
        time.sleep(0.5)
    # Once the commands' 4.8 MB, if the journal is copied into the database meanwhile.
    assert written() - before < 6_000_000


def test_an_exec_can_be_followed_through_the_debug_log(host):
    daemon = host.serve(env={"SANDLOT_LOG": "sandlot=debug"})
    sb = daemon.create()
    sh(sb, "exit 3", check=False)
    lines = [line for line in daemon.log().splitlines() if f"exec{{sandbox={sb.object_id}" in line]
    assert "TaskExecStart" in lines[0] and "started" in "".join(lines)
    assert "exited outcome=Code(3)" in lines[-1]

"""Version 2 of state.db opens whole, with the first version of kept output and files beside it.

If one of these fails, users' homes would too. Change the code, and not what is laid out here.
"""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import modal
import pytest

from support import BUSYBOX, sh
from support.images import write_files

FROZEN = Path(__file__).parent / "version_2"
SANDBOX = "sb-01HF7YAT000000000000000002"


@pytest.fixture
def old_daemon(host):
    for path in host.home.glob("state.db*"):
        path.unlink()
    with closing(sqlite3.connect(host.home / "state.db")) as db:
        db.executescript((FROZEN / "state.sql").read_text())
    write_files(host.home / "output-v1" / SANDBOX, {"starts": (FROZEN / "starts").read_bytes()})
    return host.serve()


def test_a_secret_and_a_record_are_whole(old_daemon):
    sandbox = modal.Sandbox.from_id(SANDBOX)
    assert (sandbox.poll(), sandbox.get_tags()) == (3, {"kind": "kept"})
    record = old_daemon.explain(sandbox)
    assert (record["app"], record["name"], record["failed"]) == ("old-app", "worker", True)
    assert [(run["argv"][0], run["exit_code"]) for run in record["execs"]] == [("sh", 4)]
    assert "worker" in old_daemon.cli("ps", "--failed").out
    reader = old_daemon.create(secrets=[modal.Secret.from_name("keys")])
    assert sh(reader, "echo $API_KEY").out == "sésame\n"


def test_kept_output_is_read(old_daemon):
    printed = old_daemon.cli("logs", SANDBOX, "--exec", 1)
    assert (printed.out, printed.err) == ("hi\n", "oops\n")
    assert "done" in old_daemon.cli("logs", SANDBOX).out


def test_kept_files_are_read(old_daemon):
    home = old_daemon.host.home
    [owners] = home.glob("images/trees/*")
    image = modal.Image.from_registry(BUSYBOX).build(old_daemon.app())
    note = {"image_id": image.object_id, "local_files": [], "owners": owners.name, "bytes": 4101}
    write_files(home / "kept-v1" / SANDBOX, {"note.json": json.dumps(note), "changes/left": "left"})
    for path in (home / "kept-v1" / SANDBOX).rglob("*"):
        path.chmod(0o755)
    assert old_daemon.cli("diff", SANDBOX).out == "A /left\n"

"""What format version 1 stored opens whole, in this sandlot and in every later one.

If one of these fails, users' homes would too. Change the code, and not what is laid out here.
"""

import hashlib
import json
import os
import sqlite3
import stat
import tarfile
from contextlib import closing
from pathlib import Path

import modal
import pytest

from support import BUSYBOX, Host, Identity, busybox_tar, sh
from support.daemon import lent
from support.images import from_registry, member, tar_of, write_files
from support.volumes import texts, upload

SQL = Path(__file__).parent / "version_1"
SNAPSHOT = "im-0000000000000000000002"
SANDBOX = "sb-01HF7YAT000000000000000001"

LOWER = {"d/kept": "kept", "d/changed": "old", "d/deleted": "old", "d/emptied/old": "old"}
UPPER = {"d/changed": "new", "d/emptied/new": "new"}
MERGED = {"d/kept": "kept"} | UPPER
LOWER_TAR = tar_of(*(member(path, text.encode()) for path, text in LOWER.items()))


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def create_database(path: Path, script: str) -> None:
    with closing(sqlite3.connect(path)) as db:
        db.executescript((SQL / script).read_text().replace("ARCHIVE", digest(LOWER_TAR)))


def write_layer(folder: Path, files: dict[str, str]) -> None:
    write_files(folder, files)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755)


def write_upper_layer(folder: Path) -> None:
    write_layer(folder, UPPER)
    os.mknod(folder / "d/deleted", stat.S_IFCHR, 0)
    os.setxattr(folder / "d/emptied", "user.overlay.opaque", b"y")


def id_map(host: Host) -> str:
    """Version 1's name for the ids that this host's sandboxes get."""
    [tree] = host.home.glob("images/trees/*/*/fs")
    kind = "single" if host.identity == Identity.SINGLE else "range"
    return f"{kind}-{tree.stat().st_uid}-{tree.stat().st_gid}"


def lay_out_images(images: Path, owners: str) -> None:
    for path in images.glob("index.db*"):
        path.unlink()
    create_database(images / "index.db", "index.sql")
    write_files(images / "archives", {digest(LOWER_TAR): LOWER_TAR})
    tree = images / "trees" / owners / "00000000000000000000000000000002"
    write_upper_layer(tree / "fs")
    write_files(tree, {"usage.json": '{"bytes": 6, "entries": 5}'})


def lay_out_volume(volume: Path, owners: str) -> None:
    write_layer(volume / "layers/first", LOWER)
    write_upper_layer(volume / "layers/second")
    layers = [
        {"name": "first", "entries": 6, "hidden": 0},
        {"name": "second", "entries": 5, "hidden": 4},
    ]
    for count, layer in enumerate(layers, 1):
        generation = {"format": 1, "owners": owners, "layers": layers[:count]}
        write_files(volume / "generations", {layer["name"]: json.dumps(generation)})
    (volume / "head").symlink_to("generations/second")


@pytest.fixture(scope="module")
def shared_old_daemon():
    with Host() as host:
        owners = id_map(host)
        for path in host.home.glob("state.db*"):
            path.unlink()
        create_database(host.home / "state.db", "state.sql")
        create_database(host.home / "collections.db", "collections.sql")
        lay_out_images(host.home / "images", owners)
        lay_out_volume(host.home / "volumes/vo-0000000000000000000001", owners)
        host.cli("image", "import", BUSYBOX, host.write("busybox.tar", busybox_tar()))
        yield host.serve()


@pytest.fixture
def old_daemon(shared_old_daemon):
    with lent(shared_old_daemon) as daemon:
        yield daemon


def files_of(daemon, image) -> dict[str, str]:
    """The files beneath /d. The image has no programs."""
    sandbox = daemon.create(image=image)
    files, folders = {}, ["/d"]
    while folders:
        for entry in sandbox.filesystem.list_files(folders.pop()):
            if entry.is_dir():
                folders.append(entry.path)
            else:
                files[entry.path[1:]] = sandbox.filesystem.read_text(entry.path)
    return files


def test_a_secret_has_its_value(old_daemon):
    sandbox = old_daemon.create(secrets=[modal.Secret.from_name("keys")])
    assert sh(sandbox, "echo $API_KEY").out == "sésame\n"


def test_a_dict_and_a_queue_have_their_contents(old_daemon):
    assert modal.Dict.from_name("scores")["key"] == 1
    jobs = modal.Queue.from_name("jobs")
    jobs.put(4)
    assert (jobs.len(total=True), jobs.get_many(9)) == (3, [2, 3, 4])


def test_a_volume_has_its_files_and_takes_more(old_daemon):
    volume = modal.Volume.from_name("data")
    assert texts(volume) == MERGED
    sandbox = old_daemon.create(volumes={"/v": volume})
    found = sh(sandbox, "cd /v; grep -r . d").out.split()
    assert dict(line.split(":") for line in found) == MERGED
    upload(volume, {"d/added": "added"})
    assert texts(volume) == MERGED | {"d/added": "added"}


def test_a_tag_and_a_snapshot_have_their_files(old_daemon):
    assert files_of(old_daemon, from_registry("tiny:1")) == LOWER
    assert files_of(old_daemon, modal.Image.from_id(SNAPSHOT)) == MERGED


def test_a_published_name_leads_to_its_image(old_daemon):
    assert modal.Image.from_name("saved").build(old_daemon.app()).object_id == SNAPSHOT


def test_an_ended_sandbox_has_its_record(old_daemon):
    assert modal.App.lookup("old-app").app_id == "ap-0000000000000000000001"
    sandbox = modal.Sandbox.from_id(SANDBOX)
    assert (sandbox.poll(), sandbox.get_tags()) == (3, {"kind": "kept"})
    assert sandbox.stdout.read() == "done\n"
    record = old_daemon.explain(sandbox)
    assert (record["app"], record["name"]) == ("old-app", "worker")
    assert (record["termination_reason"], record["peak_memory_bytes"]) == ("failed", 524288)
    assert [(run["argv"], run["exit_code"]) for run in record["execs"]] == [(["echo", "hi"], 0)]
    assert [(to["host"], to["allowed"]) for to in record["connections"]] == [("192.0.2.1", False)]


def test_a_file_of_image_save_loads(old_daemon):
    upper = tar_of(
        member("d/changed", b"new"),
        member("d/deleted", type=tarfile.CHRTYPE),
        member("d/emptied", type=tarfile.DIRTYPE, mode=0o755, pax_headers={"SANDLOT.opaque": "y"}),
        member("d/emptied/new", b"new"),
    )
    image = {
        "id": "im-0000000000000000000003",
        "origin": "built",
        "layers": [
            {"id": "3" * 32, "archive": {"hash": digest(LOWER_TAR), "dialect": "Oci"}},
            {"id": "4" * 32, "archive": {"hash": digest(upper), "dialect": "Native"}},
        ],
        "config": {"env": [], "workdir": None, "entrypoint": [], "cmd": [], "shell": []},
        "stand_ins": [],
        "root": None,
        "scope": None,
        "created": 1700000000,
        "expires": None,
    }
    names = [[{"kind": "tag", "name": "carried:1"}, image["id"]]]
    index = json.dumps({"version": 1, "images": [image], "names": names})
    archives = [member(f"archives/{digest(tar)}", tar) for tar in (LOWER_TAR, upper)]
    saved = tar_of(member("sandlot-images.json", index.encode()), *archives)
    old_daemon.cli("image", "load", old_daemon.host.write("images.tar", saved))
    assert files_of(old_daemon, from_registry("carried:1")) == MERGED

"""The `modal volume` command."""

import json

import pytest

from support import covers, unique

COMMANDS = ["create", "list", "put", "ls", "cp", "rm", "get", "rename", "delete"]


@covers(*(f"modal volume {command}" for command in COMMANDS), evidence="sdk")
@pytest.mark.parametrize("version", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_a_volume_from_its_creation_to_its_deletion(daemon, version, tmp_path):
    def modal_volume(*arguments, **options):
        return daemon.modal("volume", *arguments, env={"MODAL_ENVIRONMENT": environment}, **options)

    environment = unique()
    (tmp_path / "up/deep").mkdir(parents=True)
    (tmp_path / "up/deep/a").write_text("first")
    (tmp_path / "up/b").write_text("second")
    (tmp_path / "down").mkdir()

    modal_volume("create", "old", "--version", version)
    modal_volume("put", "old", tmp_path / "up", "/tree")
    modal_volume("cp", "old", "tree/b", "tree/deep/c")
    modal_volume("rm", "old", "tree/b")
    modal_volume("rename", "--yes", "old", "new")
    assert '"new"' in modal_volume("list", "--json").out
    listing = json.loads(modal_volume("ls", "new", "tree/deep", "--json").out)
    assert [next(iter(row.values())) for row in listing] == ["tree/deep/a", "tree/deep/c"]
    modal_volume("get", "new", "tree", tmp_path / "down")
    received = {path.name: path.read_text() for path in tmp_path.glob("down/tree/*/*")}
    assert received == {"a": "first", "c": "second"}
    modal_volume("delete", "--yes", "new")
    assert "not found" in modal_volume("ls", "new", check=False).err

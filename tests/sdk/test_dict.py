"""modal.Dict."""

import json

import modal
import pytest
from modal.exception import AlreadyExistsError, NotFoundError, RequestSizeError

from support import covers, sdk, unique


def members(*names: str):
    return covers(*(f"Dict.{name}" for name in names), evidence="sdk docs")


@pytest.fixture(params=["named", "ephemeral"])
def entries(request, daemon):
    if request.param == "named":
        yield modal.Dict.from_name(unique(), create_if_missing=True)
    else:
        with modal.Dict.ephemeral() as ephemeral:
            yield ephemeral


@members("from_name", "ephemeral", "put", "get", "contains", "len", "pop", "update", "clear")
def test_it_behaves_as_a_dict(entries):
    entries["text"] = "old"
    entries.update({(1, 2): {"nested": [3]}, "": b""}, text=None)
    assert (entries["text"], entries[1, 2], entries[""]) == (None, {"nested": [3]}, b"")
    assert (entries.len(), "text" in entries, entries.contains("other")) == (3, True, False)
    assert entries.get("other", 7) == 7
    assert entries.pop((1, 2)) == {"nested": [3]}
    del entries[""]
    for missing in (entries.pop, entries.__getitem__):
        with pytest.raises(KeyError):
            missing("")
    assert entries.len() == 1
    entries.clear()
    assert (entries.len(), list(entries.items())) == (0, [])


def test_a_put_says_whether_it_wrote(entries):
    assert entries.put("lock", "first", skip_if_exists=True) is True
    assert entries.put("lock", "second", skip_if_exists=True) is False
    assert entries["lock"] == "first"
    assert entries.put("lock", "third") is True


@members("keys", "values", "items")
def test_contents_come_whole_over_many_pages(daemon):
    expected = {number: bytes(number % 7 * 40_000) for number in range(60)}
    with modal.Dict.ephemeral() as entries:
        entries.update(expected)
        assert list(entries.items()) == list(expected.items())
        assert list(entries.keys()) == list(expected)
        assert list(entries.values()) == list(expected.values())


def test_an_update_has_at_most_10000_entries(daemon):
    with modal.Dict.ephemeral() as entries:
        with pytest.raises(RequestSizeError) as refusal:
            entries.update(dict.fromkeys(range(10_001)))
        assert "at most 10,000 entries" in str(refusal.value.__cause__)
        assert entries.len() == 0
        entries.update(dict.fromkeys(range(10_000)))
        assert entries.len() == 10_000


@members("objects.create", "objects.list", "objects.delete", "info", "name")
def test_dicts_are_created_listed_and_deleted_by_name_within_an_environment(daemon):
    where = {"environment_name": unique()}
    for name in ("older", "newer"):
        modal.Dict.objects.create(name, **where)
    modal.Dict.objects.create("newer", allow_existing=True, **where)
    with pytest.raises(AlreadyExistsError):
        modal.Dict.objects.create("newer", **where)
    newer, older = modal.Dict.objects.list(**where)
    assert (newer.name, older.info().name) == ("newer", "older")
    assert older.info().created_at < newer.info().created_at
    assert len(modal.Dict.objects.list(max_objects=1, **where)) == 1

    older["key"] = "value"
    modal.Dict.objects.delete("older", **where)
    for gone in (older, modal.Dict.from_name("older", **where), modal.Dict.from_name("newer")):
        with pytest.raises(NotFoundError):
            gone.len()
    assert modal.Dict.from_name("older", create_if_missing=True, **where).len() == 0


@sdk(since="1.4")
@members("from_id")
def test_an_id_leads_to_the_same_dict(entries):
    entries["key"] = "value"
    assert modal.Dict.from_id(entries.object_id)["key"] == "value"
    with pytest.raises(NotFoundError):
        modal.Dict.from_id("di-" + "0" * 22).len()


@pytest.mark.slow
@covers(
    *(f"modal dict {it}" for it in ("create", "list", "get", "items", "clear", "delete")),
    evidence="sdk",
)
def test_the_modal_command(daemon):
    environment = unique()

    def command(*arguments: str) -> str:
        return daemon.modal("dict", *arguments, env={"MODAL_ENVIRONMENT": environment}).out

    command("create", "scores")
    modal.Dict.from_name("scores", environment_name=environment)["first"] = 41
    assert "scores" in command("list", "--json")
    assert command("get", "scores", "first").strip() == "41"
    assert [list(row.values()) for row in json.loads(command("items", "scores", "--json"))] == [
        ["first", 41]
    ]
    command("clear", "scores", "--yes")
    assert json.loads(command("items", "scores", "--json")) == []
    command("delete", "scores", "--yes")
    assert json.loads(command("list", "--json")) == []

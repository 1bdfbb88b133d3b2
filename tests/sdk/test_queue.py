"""modal.Queue."""

import json
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import modal
import pytest
from modal.exception import AlreadyExistsError, InvalidError, NotFoundError, RequestSizeError

from support import covers, sdk, unique


def members(*names: str):
    return covers(*(f"Queue.{name}" for name in names), evidence="sdk docs")


@pytest.fixture
def items(daemon):
    with modal.Queue.ephemeral() as ephemeral:
        yield ephemeral


@members("ephemeral", "put", "put_many", "get", "get_many", "len")
def test_items_come_out_in_order(items):
    items.put({"first": 1})
    items.put_many([None, 3, 4])
    items.put_many([])
    assert items.len() == 4
    assert (items.get(), items.get_many(2), items.get_many(9)) == ({"first": 1}, [None, 3], [4])
    assert (items.get(block=False), items.get_many(2, block=False), items.len()) == (None, [], 0)
    with pytest.raises(queue.Empty):
        items.get(timeout=0.05)


@members("clear", "validate_partition_key")
def test_partitions_are_independent(items):
    for partition in (None, "a", "b", "é" * 32):
        items.put_many([partition] * 2, partition=partition)
    assert (items.get(partition="b"), items.len(partition="b")) == ("b", 1)
    with pytest.raises(InvalidError):
        items.put(1, partition="x" * 65)
    items.clear(partition="a")
    items.clear()
    assert (items.len(), items.len(partition="a"), items.len(total=True)) == (0, 0, 3)
    items.clear(all=True)
    assert items.len(total=True) == 0


def test_each_item_goes_to_one_of_the_takers_that_wait(items):
    with ThreadPoolExecutor(8) as takers:
        taken = [takers.submit(items.get, timeout=60) for _ in range(24)]
        items.put_many(list(range(12)))
        for number in range(12, 24):
            items.put(number)
    assert sorted(each.result() for each in taken) == list(range(24))


@members("iterate")
def test_iterating_takes_nothing_and_waits_for_more(items):
    large = [bytes([number]) * 400_000 for number in range(7)]
    items.put_many(large)
    assert list(items.iterate()) == large
    following = items.iterate(item_poll_timeout=60)
    assert [next(following) for _ in large] == items.get_many(7) == large
    threading.Timer(0.1, items.put, ["later"]).start()
    assert next(following) == "later"
    following.close()


def test_a_full_partition_refuses_a_put_or_makes_it_wait(items):
    items.put_many([0] * 4999)
    for attempt in (
        lambda: items.put_many([1, 2], False),
        lambda: items.put_many([1, 2], timeout=0.3),
    ):
        with pytest.raises(queue.Full, match="at most 5,000 items"):
            attempt()
    assert items.len() == 4999
    items.put("elsewhere", partition="other")
    threading.Timer(0.1, items.get).start()
    items.put_many([1, 2])
    assert items.get_many(5000)[-3:] == [0, 1, 2]


@pytest.mark.slow
def test_an_item_has_at_most_1_mib_and_a_partition_64(items):
    with pytest.raises(RequestSizeError) as refusal:
        items.put(bytes(1 << 20))
    assert "at most 1 MiB" in str(refusal.value.__cause__)
    item = bytes((1 << 20) - 100)
    items.put_many([item] * 64)
    with pytest.raises(queue.Full, match="at most 64 MiB"):
        items.put(item, block=False)
    assert items.get() == item
    items.put(item, block=False)


@members("from_name", "objects.create", "objects.list", "objects.delete", "info", "name")
def test_queues_are_created_listed_and_deleted_by_name(daemon):
    where = {"environment_name": unique()}
    modal.Queue.objects.create("jobs", **where)
    modal.Dict.objects.create("jobs", **where)
    with pytest.raises(AlreadyExistsError):
        modal.Queue.objects.create("jobs", **where)
    [listed] = modal.Queue.objects.list(**where)
    assert listed.name == listed.info().name == "jobs"
    modal.Queue.from_name("jobs", **where).put(1)
    assert listed.get() == 1
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(listed.get)
        modal.Queue.objects.delete("jobs", **where)
        assert isinstance(waiting.exception(timeout=30), NotFoundError)
    assert modal.Queue.objects.list(**where) == []


@sdk(since="1.4")
@members("from_id")
def test_an_id_leads_to_the_same_queue(items):
    modal.Queue.from_id(items.object_id).put(1)
    assert items.get() == 1


@pytest.mark.slow
@covers(
    *(f"modal queue {it}" for it in ("create", "list", "peek", "len", "clear", "delete")),
    evidence="sdk",
)
def test_the_modal_command(daemon):
    environment = unique()

    def command(*arguments: str) -> str:
        return daemon.modal("queue", *arguments, env={"MODAL_ENVIRONMENT": environment}).out

    command("create", "jobs")
    jobs = modal.Queue.from_name("jobs", environment_name=environment)
    jobs.put_many(["first", "second"])
    jobs.put("third", partition="other")
    [row] = json.loads(command("list", "--json"))
    assert {"2", "3"} <= set(map(str, row.values()))
    assert command("peek", "jobs", "2").split() == ["first", "second"]
    assert command("len", "jobs", "--total").strip() == "3"
    command("clear", "jobs", "--all", "--yes")
    assert jobs.len(total=True) == 0
    command("delete", "jobs", "--yes")
    assert json.loads(command("list", "--json")) == []

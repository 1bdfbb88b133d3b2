"""Dicts and Queues over time: the clock, restarts, several daemons, and functions."""

import queue
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import modal
import pytest
from modal.exception import Error, NotFoundError
from modal_proto import api_pb2 as api

from support import unique, wait_until
from support.thin import CLIENT, ThinGrpc, framed


def named(name: str = "shared") -> tuple[modal.Dict, modal.Queue]:
    kinds = (modal.Dict, modal.Queue)
    return tuple(kind.from_name(name, create_if_missing=True).hydrate() for kind in kinds)


def test_an_entry_expires_seven_days_after_its_last_read_or_write(host):
    daemon, (entries, _) = host.serve(), named()
    entries.update(read=1, written=1, idle=1)
    daemon.advance("6d")
    entries["written"] = entries["read"]
    daemon.advance("23h")
    assert entries.len() == 3
    daemon.advance("2h")
    assert (entries.len(), list(entries.keys())) == (2, ["read", "written"])
    assert entries.put("idle", 2, skip_if_exists=True)
    daemon.advance("6d")
    assert dict(entries.items()) == {"idle": 2}


def test_a_partition_expires_after_its_last_put(host):
    daemon, (_, items) = host.serve(), named()
    items.put_many([1, 2])
    for partition in ("short", "renewed"):
        items.put(1, partition=partition, partition_ttl=600)
    daemon.advance("6m")
    items.put(2, partition="renewed", partition_ttl=600)
    daemon.advance("6m")
    assert (items.len(partition="short"), items.get_many(9, partition="renewed")) == (0, [1, 2])
    daemon.advance("23h")
    assert items.get() == 1
    daemon.advance("1h")
    assert items.len(total=True) == 0


def test_named_ones_survive_a_kill_and_ephemeral_ones_go_with_their_daemon(host):
    daemon, (entries, items) = host.serve(), named()
    with modal.Dict.ephemeral() as ephemeral:
        ephemeral["key"] = 1
    entries["key"] = "value"
    items.put_many([1, 2])
    items.get()
    daemon.kill()

    host.serve()
    entries, items = named()
    assert (entries["key"], items.get_many(9)) == ("value", [2])
    with pytest.raises(NotFoundError):
        wait_until(lambda: not modal.Dict.from_id(ephemeral.object_id).len(), timeout=30)

    host.serve("--fresh")
    assert modal.Dict.objects.list() == []


def test_a_newer_format_is_refused(host):
    with closing(sqlite3.connect(host.home / "collections.db")) as db:
        db.execute("PRAGMA user_version = 99")
    host.serve()
    with pytest.raises(Error, match="format version 99.*upgrade sandlot"):
        named()


def test_each_item_goes_to_one_taker_across_daemons(host):
    handles = []
    for _ in range(3):
        host.serve()
        handles.append(named()[1])

    def take(items) -> list[int]:
        return list(iter(lambda: items.get(timeout=60), None))

    with ThreadPoolExecutor(4) as pool:
        takers = pool.map(take, handles[1:] * 2)
        for start in range(0, 200, 10):
            handles[0].put_many(list(range(start, start + 10)))
        handles[0].put_many([None] * 4)
        taken = list(takers)
    assert sorted(number for each in taken for number in each) == list(range(200))
    assert all(each == sorted(each) for each in taken)


def test_a_taker_that_has_gone_takes_nothing(daemon):
    _, items = named(unique())
    client = ThinGrpc(daemon)
    request = api.QueueGetRequest(queue_id=items.object_id, timeout=50, n_values=1)
    client.send(CLIENT + "QueueGet", framed(request))
    client.call(CLIENT + "QueueLen", api.QueueLenRequest(queue_id=items.object_id))
    client.vanish()
    with pytest.raises(queue.Empty):
        items.get(timeout=0.3)
    items.put("kept")
    assert items.get(timeout=10) == "kept"


@pytest.mark.slow
def test_a_queue_has_at_most_100000_partitions(host):
    host.serve()
    _, items = named()
    items.put(1)
    # To make them one call at a time would take a minute.
    with closing(sqlite3.connect(host.home / "collections.db")) as db, db:
        db.execute(
            """
            WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers LIMIT 99998)
            INSERT INTO partitions SELECT NULL, queue, n, expires_at, 0, 0 FROM numbers, partitions
            """
        )
    items.put(1, partition="last")
    with pytest.raises(queue.Full, match="at most 100,000 partitions"):
        items.put(1, partition="one more", block=False)
    items.get(partition="last")
    items.put(1, partition="one more", block=False)


def test_functions_use_them_unless_their_access_is_restricted(python_daemon):
    app, (entries, items) = modal.App(), named(unique())

    def work():
        entries[items.get()] = "done"

    free = app.function(serialized=True, name="free")(work)
    restricted = app.function(serialized=True, name="bound", restrict_modal_access=True)(work)
    items.put_many(["first", "second"])
    with app.run():
        free.remote()
        with pytest.raises(Error, match="restrict_modal_access"):
            restricted.remote()
    assert (dict(entries.items()), items.len()) == ({"first": "done"}, 1)

"""What volumes cost when nobody writes, and what a call of a Dict or a Queue costs."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import modal

from frame import Bench, Figure, Line, in_turn, milliseconds
from peers import TRUE
from rig import Rig
from support import BUSYBOX, usage, wait_until

# Long enough for the last commits, and for the sampler to slow down.
SETTLING_SECONDS = 15


def idle_volumes(bench: Bench) -> Iterator[Line]:
    count, daemon = bench.size(1000, quick=20), Rig(bench).daemon
    volume = modal.Volume.from_name("bench", create_if_missing=True)
    image = modal.Image.from_registry(BUSYBOX).build(daemon.app())
    for number in range(count):
        script = f"echo > /v/{number}; exec sleep 3600"
        daemon.create("sh", "-c", script, image=image, volumes={"/v": volume}, timeout=3600)
    wait_until(lambda: len(volume.listdir("/")) == count, "the background commits")
    time.sleep(SETTLING_SECONDS)

    # The kernel reaps the launcher's jobs, so only the daemon's own time shows. It starts each.
    seconds, used = bench.size(30, quick=5), usage.cpu_seconds(daemon.pid)
    time.sleep(seconds)
    share = (usage.cpu_seconds(daemon.pid) - used) / seconds * 100
    work = f"{count:,} idle sandboxes that wrote to a volume: the daemon's CPU"
    yield Line(work, Figure("", [share], "% of a core"), at_most=1)


def collections(bench: Bench) -> Iterator[Line]:
    count, sandbox = bench.size(100_000, quick=5000), Rig(bench).daemon.create()
    empty, full = _calls("empty", 0), _calls("full", count)
    for work in empty:
        rivals = {
            "Python SDK": empty[work],
            "SDK exec": lambda: sandbox.exec(TRUE).wait(),
            "full": full[work],
        }
        timed = {name: partial(milliseconds, call) for name, call in rivals.items()}
        call, round_trip, crowded = in_turn(bench.size(40, quick=5), timed)
        yield Line(work, call, round_trip, at_most=0.5)
        alone = Figure("the same with none", call.samples)
        yield Line(f"{work}, with {count:,} entries", crowded, alone, at_most=1.5)


def _calls(name: str, count: int) -> dict[str, Callable[[], object]]:
    entries = modal.Dict.from_name(name, create_if_missing=True).hydrate()
    items = modal.Queue.from_name(name, create_if_missing=True).hydrate()
    for start in range(0, count, 2500):
        entries.update(dict.fromkeys(range(start, start + 2500), "value"))
        items.put_many(["item"] * 2500, partition=str(start) if start else None)
    return {
        "`Dict.put`": lambda: entries.put(time.time(), "value"),
        "`Dict.get`": lambda: entries.get(count // 2),
        "`Queue.put`": lambda: items.put("item"),
        "`Queue.get`": items.get,
    }

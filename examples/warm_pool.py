"""A pool of sandboxes that have started already, handed out by a web endpoint.

sandlot serve &
eval "$(sandlot env)"
modal deploy examples/warm_pool.py      # prints the endpoint's URL
curl URL                                # {"id": "sb-...", "url": "https://...", "warm": true}
sandlot clock advance 25m               # the schedule replaces those about to expire
"""

import json
import time
import urllib.request
from collections.abc import Callable, Iterable
from typing import Any, TypedDict

import modal

POOL_SIZE = 2
PORT = 8080
ROUND_MINUTES = 5
LIFETIME_MINUTES = 30
# A sandbox leaves the pool while it has two rounds to live, so that its user gets at least one.
ROUNDS_IN_POOL = LIFETIME_MINUTES // ROUND_MINUTES - 2

app = modal.App("warm-pool")
pool = modal.Queue.from_name("warm-pool", create_if_missing=True)


class Entry(TypedDict):
    id: str
    url: str
    # Its age. `sandlot clock advance` moves schedules and lifetimes, but not `time.time()`.
    rounds: int


def is_healthy(entry: Entry) -> bool:
    try:
        with urllib.request.urlopen(entry["url"], timeout=5) as response:
            return bool(response.status == 200)
    except OSError:
        return False


def start() -> Entry:
    server = ["python", "-m", "http.server", str(PORT)]
    sb = modal.Sandbox.create(*server, encrypted_ports=[PORT], timeout=LIFETIME_MINUTES * 60)
    entry = Entry(id=sb.object_id, url=sb.tunnels()[PORT].url, rounds=0)
    while not is_healthy(entry):
        if sb.poll() is not None:
            raise RuntimeError(f"sandbox {sb.object_id} ended before its server was up")
        time.sleep(0.05)
    return entry


@app.function(max_containers=1)
def refill() -> None:
    while pool.len() < POOL_SIZE:
        pool.put(start())


@app.function(schedule=modal.Period(minutes=ROUND_MINUTES))
def maintain() -> None:
    for entry in pool.get_many(POOL_SIZE, block=False):
        entry["rounds"] += 1
        if entry["rounds"] < ROUNDS_IN_POOL and is_healthy(entry):
            pool.put(entry)
        else:
            modal.Sandbox.from_id(entry["id"]).terminate()
    refill.remote()


def take() -> dict[str, object]:
    while entry := pool.get(block=False):
        if is_healthy(entry):
            break
        modal.Sandbox.from_id(entry["id"]).terminate()
    refill.spawn()
    chosen = entry or start()
    return {"id": chosen["id"], "url": chosen["url"], "warm": entry is not None}


@app.function()
@modal.concurrent(max_inputs=8)
@modal.wsgi_app()
def claim() -> Callable[..., Iterable[bytes]]:
    def application(_: dict[str, Any], start_response: Callable[..., object]) -> list[bytes]:
        body = json.dumps(take()).encode()
        start_response("200 OK", [("Content-Type", "application/json")])
        return [body]

    return application

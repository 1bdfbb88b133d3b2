"""Classes, generators, concurrent inputs and batches. Its containers import this file."""

import asyncio
import os
import time

import modal

app = modal.App("classes")


def task_id():
    return os.environ["MODAL_TASK_ID"]


@app.cls(max_containers=1, env={"COLOUR": "red"})
class Counter:
    name: str = modal.parameter(default="plain")
    step: int = modal.parameter(default=1)

    @modal.enter()
    def begin(self):
        self.total = 100

    @modal.exit()
    def end(self):
        time.sleep(float(os.environ.get("EXIT_SECONDS", "0")))
        print(f"{self.name} leaves at {self.total}")

    @modal.method()
    def add(self):
        self.total += self.step
        return self.name, self.total, task_id()

    @modal.method()
    def colour(self):
        return os.environ["COLOUR"], task_id()

    @modal.method()
    def count(self, most):
        yield from range(0, most, self.step)

    @modal.method()
    def ask(self, name):
        return Counter(name=name).add.remote()[0]


@app.cls()
class Broken:
    @modal.enter()
    def begin(self):
        raise KeyError("no model")

    @modal.method()
    def run(self): ...


@app.function(max_containers=1)
def produce(sizes, then=None):
    for size in sizes:
        yield bytes(size)
    if then == "raise":
        raise ValueError("ran dry")
    if then == "wait":
        time.sleep(600)


arrived = {}


@app.function(max_containers=1, timeout=600)
@modal.concurrent(max_inputs=4, target_inputs=2)
async def meet(group, size):
    """Returns once `size` inputs of this group are running in one container."""
    members = arrived.setdefault(group, [])
    members.append(None)
    while len(members) < size:
        await asyncio.sleep(0.01)
    return task_id()


@app.function(max_containers=1)
@modal.batched(max_batch_size=3, wait_ms=600_000)
def batch_of(items):
    return [(item, len(items)) for item in items]

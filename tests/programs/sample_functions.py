"""The app that most tests of functions call. Its containers import this file, and nothing else."""

import os
import sys
import time
from pathlib import Path

import modal

app = modal.App("samples")


def task_id():
    return os.environ["MODAL_TASK_ID"]


@app.function()
def run(source, **names):
    """Runs Python source with these names, and returns what it leaves in `result`."""
    names |= {"modal": modal, "os": os, "sys": sys, "time": time, "Path": Path}
    exec(source, names)
    return names.get("result")


@app.function(max_containers=2)
def add(left, right=0):
    return left + right


@app.function()
def divide(left, right):
    return left / right


@app.function(max_containers=2)
def where(_):
    return task_id()


@app.function(single_use_containers=True)
def where_once():
    return task_id()


@app.function(max_containers=1)
def factorial(number):
    return number * factorial.remote(number - 1) if number > 1 else 1


@app.function(max_containers=1)
async def nap(seconds):
    import asyncio

    await asyncio.sleep(seconds)
    return task_id()


attempts = {}


@app.function(max_containers=1, retries=modal.Retries(max_retries=2, initial_delay=0))
def fail_at_first(key, failures):
    attempts[key] = attempts.get(key, 0) + 1
    if attempts[key] <= failures:
        raise KeyError(f"attempt {attempts[key]}")
    return attempts[key]


@app.function(timeout=1, startup_timeout=120)
def overrun():
    time.sleep(100)


@app.function(memory=(128, 160))
def hog():
    return len([b"x" * (16 << 20) for _ in range(20)])


@app.function(block_network=True, timeout=120)
def grade(code, **options):
    sandbox = modal.Sandbox.create(timeout=60, **options)
    try:
        return sandbox.exec("python", "-c", code).stdout.read()
    finally:
        sandbox.terminate()


@app.function(restrict_modal_access=True)
def run_restricted(source, **names):
    return run.local(source, **names)


@app.function(
    image=modal.Image.debian_slim().env({"PYTHONPATH": "/opt/own"}).workdir("/srv"),
    secrets=[modal.Secret.from_dict({"FROM_SECRET": "hidden", "http_proxy": "http://127.0.0.1:1"})],
    env={"FROM_ENV": "shown"},
)
def surroundings():
    return os.getcwd(), dict(os.environ)

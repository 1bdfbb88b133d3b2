"""workload.py ACTIVITY IMAGE PYTHON_IMAGE HOME WORD does one kind of work until its daemon dies.

It prints a line of JSON for each thing that the daemon has acknowledged. Every process that it
starts has WORD as an argument.
"""

import io
import itertools
import json
import re
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import modal

activity, base, python_base, home, word = sys.argv[1:]
app = modal.App.lookup("crashes", create_if_missing=True)
image = modal.Image.from_registry(base)
LINGER = ["sh", "-c", "sleep 600; :", word]


def acknowledged(kind, **facts):
    print(json.dumps({"kind": kind, **facts}), flush=True)


def create(name):
    sandbox = modal.Sandbox.create(*LINGER, app=app, image=image, memory=(64, 128), cpu=(1, 1))
    acknowledged("sandbox", id=sandbox.object_id)
    modal.Secret.objects.create(name, {"VALUE": name})
    acknowledged("secret", name=name)


def nest(name):
    options = {"memory": (64, 128), "experimental_options": {"vm_runtime": True}}
    sandbox = modal.Sandbox.create(*LINGER, app=app, image=image, **options)
    acknowledged("sandbox", id=sandbox.object_id)
    like_docker = f"""
        echo {name} > /made; seq 100000 > /filler; cp /made /var/lib/docker
        mount -t tmpfs t /root; ip link add own type bridge
        cd /sys/fs/cgroup; cd memory; mkdir -p own/inner; echo $$ > own/inner/cgroup.procs
        sh -c 'sleep 600; :' {word} >/dev/null 2>&1 &
    """
    process = sandbox.exec("sh", "-ec", like_docker)
    assert process.wait() == 0, process.stderr.read()
    acknowledged("image", id=sandbox.snapshot_filesystem().object_id, text=name)


def execute(name):
    resident.exec(*LINGER)
    assert resident.exec("echo", name).stdout.read() == f"{name}\n"


def build(name):
    steps = [f"echo {name} > /made", f"sh -c 'seq 100000 > /filler; :' {word}"]
    acknowledged("image", id=image.run_commands(*steps).build(app).object_id, text=name)
    acknowledged("build", steps=steps, text=name)


def snapshot(name):
    resident.exec("sh", "-c", f"echo {name} > /made; seq 100000 > /filler").wait()
    acknowledged("image", id=resident.snapshot_filesystem().object_id, text=name)


def commit(name):
    volume = modal.Volume.from_name("crashes", create_if_missing=True)
    write = f"mkdir /data/{name} && cd /data/{name} && seq 100000 > filler && echo {name} > made"
    modal.Sandbox.create("sh", "-c", write, app=app, image=image, volumes={"/data": volume}).wait()
    acknowledged("file", path=f"{name}/made", text=name)
    with volume.batch_upload() as batch:
        batch.put_file(io.BytesIO(f"{name}\n".encode()), f"{name}/uploaded")
    acknowledged("file", path=f"{name}/uploaded", text=name)


def publish(name):
    resident.exec("sh", "-c", f"echo {name} > /made; seq 100000 > /filler").wait()
    resident.snapshot_filesystem().publish(name)
    acknowledged("published", name=name)


def deploy(name):
    deployed = modal.App(name, tags={"name": name})
    with tempfile.NamedTemporaryFile("w", buffering=1) as local:
        print(f"local-{name}", file=local)
        own = modal.Image.from_registry(python_base).run_commands(f"echo built-{name} > /built")
        own = own.add_local_file(local.name, "/local")
        secrets = [modal.Secret.from_dict({"VALUE": f"secret-{name}"})]
        deployed.function(name="look", image=own, secrets=secrets, serialized=True)(lambda: None)
        deployed.deploy()
    acknowledged("deployed", name=name, mark=mark_of_dependencies())


@cache
def mark_of_dependencies():
    """It changes if they are fetched again. Only the first round, which no crash cuts, asks."""
    try:
        modal.Function.from_name(f"{word}-0", "look").remote()
    except modal.exception.RemoteError as failure:
        return re.search(r"found \S+ \S+ (\S+)", str(failure))[1]


def keep(name):
    fail = f"echo {name} | tee /made; seq 100000 > /filler; exit 1"
    sandbox = modal.Sandbox.create("sh", "-c", fail, word, app=app, image=image)
    sandbox.wait()
    acknowledged("failed", id=sandbox.object_id, text=name, is_kept=False)
    # Its files are kept only after its result is out.
    while not Path(home, "kept-v1", sandbox.object_id, "note.json").exists():
        time.sleep(0.001)
    acknowledged("failed", id=sandbox.object_id, text=name, is_kept=True)


def enqueue(name):
    entries = modal.Dict.from_name("crashes", create_if_missing=True)
    items = modal.Queue.from_name("crashes", create_if_missing=True)
    items.put_many(["taken", "left"], partition=name)
    assert items.get(partition=name) == "taken"
    entries[name] = name
    acknowledged("collections", name=name)


work = {each.__name__: each for each in (create, build, snapshot, commit, publish, deploy, enqueue)}
work |= {"exec": execute, "nest": nest, "keep": keep}
resident = modal.Sandbox.create(*LINGER, app=app, image=image)
# A first round outside the window, so that every crash has acknowledged work to lose.
began = time.monotonic()
work[activity](f"{word}-0")
round_seconds = time.monotonic() - began
resident.exec("true").wait()
acknowledged("sandbox", id=resident.object_id, round_seconds=round_seconds)
for number in itertools.count(1):
    work[activity](f"{word}-{number}")

"""Seeded histories over several sandboxes and a client, on a real volume and on a model of one.

`make soak` raises SOAK_STEPS, which is the sum over the kinds of home.
"""

import io
import os
import random
import shutil
import subprocess
import tempfile
from collections import deque
from contextlib import suppress
from pathlib import Path

import modal
import pytest
from modal.exception import ConflictError, Error

from support import BUSYBOX, Identity, sh, wait_until
from support import volume_model as model
from support.functions import PROGRAMS
from support.volumes import new_volume, paths, texts, without_background_commits

STEPS = int(os.environ.get("SOAK_STEPS", 2400))
SEED = os.environ.get("SOAK_SEED", "1")
HOMES = {"disk": "/var/tmp", "tmpfs": "/dev/shm"}
SANDBOXES = 3


@pytest.fixture(scope="module")
def driver(tmp_path_factory) -> Path:
    program = tmp_path_factory.mktemp("driver") / "driver"
    subprocess.run(["cc", "-static", "-o", program, PROGRAMS / "volume_driver.c"], check=True)
    return program


class Container:
    """A sandbox, and the model of what it sees."""

    def __init__(self, history: "History", sandbox: modal.Sandbox):
        self.sandbox, self.log = sandbox, history.log
        self.mount = model.Mount(history.tree, history.daemon.identity != Identity.SINGLE)
        self.driver = sandbox.exec("/driver", bufsize=1)
        self.replies = iter(self.driver.stdout)
        self.check()

    def send(self, *lines: str) -> list[str]:
        self.log.extend(f"{self.sandbox.object_id[-4:]}: {line}" for line in lines)
        self.driver.stdin.write("".join(f"{line}\n" for line in (*lines, "end")))
        self.driver.stdin.drain()
        return sorted(line[:-1] for line in iter(self.replies.__next__, ".\n"))

    def check(self, *first: str) -> None:
        assert self.send(*first, "show") == model.lines(self.mount.tree)

    def commit(self) -> None:
        """A reload of a volume that is in use commits, and then fails."""
        self.send("enter")
        with pytest.raises(ConflictError, match="open files"):
            self.sandbox.reload_volumes()
        self.mount.commit()

    def reload(self) -> None:
        self.send("unmap", "leave")
        self.sandbox.reload_volumes()
        self.mount.commit()
        self.mount.reload()
        self.check()

    def end(self) -> None:
        self.log.append(f"{self.sandbox.object_id[-4:]}: end")
        self.sandbox.terminate(wait=True)
        # The SDK complains of a stream that is dropped half read.
        with suppress(Error):
            list(self.replies)
        self.mount.commit()


class History:
    def __init__(self, daemon, image, seed: str):
        self.daemon, self.image, self.rng = daemon, image, random.Random(seed)
        self.volume, self.tree, self.log = new_volume(), {}, deque(maxlen=400)
        self.containers = [self.start() for _ in range(SANDBOXES)]

    def start(self) -> Container:
        sandbox, _ = without_background_commits(self.daemon, self.volume, self.image)
        return Container(self, sandbox)

    def turn(self) -> int:
        """Takes some steps, and returns how many."""
        place = self.rng.randrange(SANDBOXES)
        container = self.containers[place]
        steps = [container.mount.step(self.rng) for _ in range(self.rng.choice([1, 3, 20, 60]))]
        container.check(*steps)
        match self.rng.choices(["commit", "reload", "end", "client", None], [4, 3, 1, 2, 2])[0]:
            case "commit":
                container.commit()
            case "reload":
                container.reload()
            case "end":
                container.end()
                self.containers[place] = self.start()
            case "client":
                self.change_as_client()
            case None:
                return len(steps)
        return len(steps) + 1

    def change_as_client(self) -> None:
        path, text, tree = model.random_path(self.rng), model.random_text(self.rng), self.tree
        kinds = {model.kind(tree, parent) for parent in model.parents(path)}
        if path in tree and self.rng.random() < 0.5:
            self.log.append(f"client: remove {path}")
            self.volume.remove_file(path, recursive=True)
            model.remove(tree, path)
        elif kinds <= {None, "folder"} and model.kind(tree, path) != "folder":
            self.log.append(f"client: upload {path} {text}")
            with self.volume.batch_upload(force=True) as batch:
                batch.put_file(io.BytesIO(text.encode()), path, mode=0o644)
            for parent in model.parents(path):
                tree.setdefault(parent, model.Node("folder", 0o755))
            tree[path] = model.Node("file", 0o644, 0, text, self.rng.getrandbits(60))
        assert sorted(paths(self.volume)) == sorted(tree)

    def commit_in_the_background(self) -> None:
        """One write, since no test can tell which of several a background commit will have seen."""
        sandbox = self.daemon.create(image=self.image, volumes={"/v": self.volume})
        container, text = Container(self, sandbox), model.random_text(self.rng)
        container.mount.tree["late"] = model.Node("file", 0o644, 0, text)
        files = [path for path, node in self.tree.items() if node.kind == "file"]
        container.check(*(f"open {path}" for path in files), f"write late {text}")
        self.change_as_client()
        wait_until(lambda: texts(self.volume).get("late") == text, "a background commit")
        container.mount.commit()
        self.containers.append(container)

    def finish(self) -> None:
        for container in self.containers:
            container.end()
        self.start().end()
        modal.Volume.objects.delete(self.volume.name)


@pytest.fixture(params=HOMES)
def home(request):
    folder = Path(tempfile.mkdtemp(prefix="sandlot-test-", dir=HOMES[request.param]))
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def daemon(home, new_host):
    return new_host(home=home).serve()


@pytest.fixture
def image(daemon, driver):
    image = modal.Image.from_registry(BUSYBOX).add_local_file(driver, "/driver", copy=True)
    return image.build(daemon.app())


def test_a_store_to_a_new_mapping_of_a_committed_file_is_committed(daemon, image):
    volume = new_volume()
    sb = daemon.create(image=image, volumes={"/v": volume})
    sh(sb, "printf old > /v/file")
    wait_until(lambda: texts(volume) == {"file": "old"})
    sh(sb, r"printf 'map file\nstore file new\n' | /driver")
    sb.terminate(wait=True)
    assert texts(volume) == {"file": "new"}


@pytest.mark.slow
@pytest.mark.timeout(300 + STEPS // 10)
def test_a_volume_follows_its_model(home, daemon, image):
    left = STEPS // len(HOMES)
    while left > 0:
        history = History(daemon, image, f"{SEED} {home.parent} {left}")
        goal = max(left - 10_000, 0)
        try:
            while left > goal:
                left -= history.turn()
            history.commit_in_the_background()
            history.finish()
        except AssertionError:
            print("\n".join(history.log))
            raise

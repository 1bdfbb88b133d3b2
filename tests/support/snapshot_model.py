"""Seeded histories of changes and snapshots. Each snapshot must equal the live tree at its time."""

import difflib
import random
import re

import modal

from support.daemon import Daemon
from support.images import from_registry
from support.processes import sh

NAMES = ["a", "b", "c", ".wh.d"]
IMAGE = """
    mkdir /m && cd /m && mkdir -p a/a/a a/b b/c && echo 1 > a/c && echo 2 > a/a/b && echo 3 > c \
    && echo 4 > b/c/a && ln -s ../a b/a && chmod 1770 a/b
"""
# A live overlay's link counts and inode numbers are off for linked files of the image.
DESCRIBE = """
    cd /m
    find . -mindepth 1 -type d | sort | xargs -r stat -c '%n %a %u:%g %y'
    find . ! -type d | sort | xargs -r stat -c '%N %F %a %u:%g %s %y'
    find . -type f | sort | xargs -r md5sum
"""


class History:
    def __init__(self, daemon: Daemon, seed: str):
        self.daemon, self.random, self.steps = daemon, random.Random(seed), [f"# seed {seed}"]
        self.files, self.folders = ["a/c", "c"], ["a", "a/a", "b"]
        self.snapshots: dict[str, str] = {}
        self.sandbox = self._start(from_registry().run_commands(" ".join(IMAGE.split())))

    def _start(self, image):
        return self.daemon.create("sleep", "3600", image=image, timeout=3600)

    def _path(self) -> str:
        """Mostly one that exists, or a name in a folder that does."""
        if self.files and self.random.random() < 0.5:
            return self.random.choice(self.files)
        return f"{self.random.choice(['.', *self.folders])}/{self.random.choice(NAMES)}"

    def _change(self) -> str:
        path, other, number = self._path(), self._path(), self.random.randrange(1000)
        return self.random.choice(
            [
                f"[ -p {path} ] || echo {number} > {path}",
                f"[ -p {path} ] || echo {number} >> {path}",
                # The size and the time stay as they were.
                f"[ -f {path} ] && touch -r {path} /time && echo {number % 10} | "
                f"dd of={path} conv=notrunc bs=1 count=1 && touch -r /time {path}",
                f"[ -p {path} ] || truncate -s {number * 50} {path}",
                f"mkdir -p {path}",
                f"mkdir -p {path}",
                f"rm -rf {path}",
                f"rm -rf {path}; mkdir {path}",
                f"mv -T {path} {other}",
                f"ln {path} {other}",
                f"ln -sn {self.random.choice(NAMES)} {other}",
                f"mkfifo {path}",
                f"chmod {self.random.choice(['700', '755', '4711', '1777'])} {path}",
                f"chown -h {number}:{number % 7} {path}",
            ]
        )

    def step(self) -> None:
        changes = [self._change() for _ in range(self.random.randrange(6))]
        self.steps += [*changes, "# snapshot"]
        script = "".join(f"({change}) 2>/dev/null; " for change in changes)
        live = sh(self.sandbox, f"cd /m; {script}{DESCRIBE}").out
        self.files = re.findall(r"^[0-9a-f]{32}  (\S+)$", live, re.MULTILINE)
        self.folders = re.findall(r"^(\./\S+) \d+ \d+:", live, re.MULTILINE)
        newest = self.sandbox.snapshot_filesystem().object_id
        self.snapshots[newest] = live

        chosen, draw = self.random.choice([*self.snapshots]), self.random.random()
        if draw < 0.25:
            self.steps.append(f"# delete number {[*self.snapshots].index(chosen)}")
            modal.Image.objects.delete(chosen)
            del self.snapshots[chosen]
        elif draw < 0.3:
            self.steps.append(f"# go on from number {[*self.snapshots].index(chosen)}")
            self.sandbox.terminate()
            self.sandbox = self._start(modal.Image.from_id(chosen))
        elif draw < 0.5:
            self.check(newest)

    def check(self, snapshot: str) -> None:
        restored = self._start(modal.Image.from_id(snapshot))
        found, live = sh(restored, DESCRIBE).out, self.snapshots[snapshot]
        difference = difflib.unified_diff(live.splitlines(), found.splitlines(), "live", "restored")
        assert found == live, "\n".join([*self.steps, *difference])
        restored.terminate()

    def run(self, snapshots: int) -> None:
        for _ in range(snapshots):
            self.step()
        self.sandbox.terminate(wait=True)
        self.daemon.host.cli("image", "prune")
        for snapshot in self.snapshots:
            self.check(snapshot)

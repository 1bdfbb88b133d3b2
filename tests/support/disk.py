"""A small ext4 disk in a file, which can fill up or lose its power. It needs root."""

import os
import subprocess
from pathlib import Path

# Nothing reaches the device for a while unless it is synced, not even a file that was renamed.
OPTIONS = "loop,commit=600,noauto_da_alloc,noinit_itable"


def _run(*command: object) -> None:
    subprocess.run([*map(str, command)], check=True, stdout=subprocess.DEVNULL)


class LoopDisk:
    """As a context manager, it is mounted at `path`."""

    def __init__(self, folder: Path, size: str):
        self.path, self._file = folder / "disk", folder / "disk.img"
        self.path.mkdir()
        _run("mkfs.ext4", "-qF", "-m0", "-J", "size=8", "-b4096", self._file, size)

    def __enter__(self) -> "LoopDisk":
        _run("mount", "-o", OPTIONS, self._file, self.path)
        return self

    def __exit__(self, *_) -> None:
        _run("umount", "--lazy", self.path)

    def sync(self) -> None:
        _run("sync", "--file-system", self.path)

    def commit_journal(self) -> None:
        """As ext4 does every five seconds: new names reach the disk, but not their files' data."""
        with (self.path / "journal-mark").open("w") as file:
            os.chmod(file.name, 0o600)
            os.fsync(file.fileno())

    def cut_power(self) -> None:
        """Goes on with only what the device has been sent so far. Nothing may be using it."""
        copy = self._file.with_suffix(".copy")
        _run("cp", "--sparse=always", self._file, copy)
        self.__exit__()
        copy.replace(self._file)
        self.__enter__()

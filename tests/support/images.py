"""Archives to import, and shorthands for building an image and looking inside it."""

import io
import json
import tarfile
from pathlib import Path

from support.busybox import BUSYBOX
from support.daemon import Daemon, unique
from support.host import Host
from support.processes import sh


def member(name: str, data: bytes = b"", **attributes) -> tuple[tarfile.TarInfo, bytes]:
    """A regular file, unless `attributes` of a TarInfo say otherwise."""
    entry = tarfile.TarInfo(name)
    entry.size = len(data)
    for key, value in attributes.items():
        setattr(entry, key, value)
    return entry, data


def tar_of(*members: tuple[tarfile.TarInfo, bytes]) -> bytes:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for entry, data in members:
            tar.addfile(entry, io.BytesIO(data))
    return archive.getvalue()


def from_registry(tag: str = BUSYBOX, **options):
    import modal

    return modal.Image.from_registry(tag, **options)


def uncached():
    """Busybox with a layer that no build has seen, so that later steps really run."""
    return from_registry().env({"UNIQUE": unique()})


def output(daemon: Daemon, image, script: str) -> str:
    """What a shell script prints in a new sandbox on `image`."""
    sandbox = daemon.create("sleep", "600", image=image)
    try:
        return sh(sandbox, script).out
    finally:
        sandbox.terminate()
        sandbox.wait(raise_on_termination=False)


def build_error(daemon: Daemon, image) -> str:
    import modal.exception
    import pytest

    with pytest.raises(modal.exception.ImageBuildError) as failure:
        image.build(daemon.app())
    return str(failure.value)


def write_files(folder: Path, files: dict[str, str | bytes]) -> Path:
    for name, contents in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return folder


def listed(host: Host, *options: str) -> list[dict]:
    return json.loads(host.cli("image", "list", "--json", *options).out)


def tags(host: Host) -> set[str]:
    return {image["tag"] for image in listed(host) if image["tag"]}


def stored_layers(host: Host) -> set[str]:
    return {path.name for path in host.home.glob("images/trees/*/*")}

"""What images cost: create against their size, snapshots against the change, and pulls."""

import os
import shutil
import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import modal

import peers
from frame import Bench, Figure, Line, in_turn, milliseconds
from peers import TRUE, Peers
from support import BUSYBOX, Daemon, Host, run, sh
from support.registry import Layout, Registry

# "The same", with room for the noise between two medians.
SAME = 1.2


def _padded(daemon: Daemon, megabytes: int) -> modal.Image:
    """Busybox and files of 100 kB, so that their number grows with the size."""
    fill = f"for n in $(seq {megabytes * 10}); do head -c 100000 /dev/urandom > /padding/$n; done"
    image = modal.Image.from_registry(BUSYBOX).run_commands(f"mkdir /padding && {fill}")
    return image.build(daemon.app())


def _time_start(daemon: Daemon, image: modal.Image) -> float:
    started: list[modal.Sandbox] = []

    def start() -> None:
        started.append(modal.Sandbox.create(app=app, image=image))
        assert started[0].exec(TRUE).wait() == 0

    app = daemon.app()
    elapsed = milliseconds(start)
    started[0].terminate(wait=True)
    return elapsed


def _snapshots(daemon: Daemon, image: modal.Image, megabytes: int) -> Callable[[], float]:
    sandbox = daemon.create(image=image, timeout=3600)

    def sample() -> float:
        sh(sandbox, f"head -c {megabytes * 10**6} /dev/urandom > /changed")
        return milliseconds(sandbox.snapshot_filesystem)

    return sample


def size(bench: Bench) -> Iterator[Line]:
    daemon = bench.cleanup.enter_context(Host()).serve()
    megabytes = bench.size(1000, quick=20)
    big = f"a {megabytes:,} MB image"
    images = {big: _padded(daemon, megabytes - 2), "a 5 MB image": _padded(daemon, 3)}
    os.sync()

    starts = {name: partial(_time_start, daemon, image) for name, image in images.items()}
    ours, small = in_turn(bench.size(50, quick=5), starts)
    yield Line(f"Create to first result, Python SDK, on {big}", ours, small, at_most=SAME)

    runs = bench.size(20, quick=3)
    ours, small = in_turn(runs, {name: _snapshots(daemon, it, 1) for name, it in images.items()})
    yield Line(f"Snapshot of a 1 MB change to {big}", ours, small, at_most=SAME)
    [more] = in_turn(bench.size(5, quick=2), {"": _snapshots(daemon, images[big], 100)})
    yield Line(f"Snapshot of a 100 MB change to {big}", more, ours, at_most=100)


def _series(bench: Bench, count: int) -> tuple[Figure, Figure]:
    """The time and the disk that the snapshots take, of a sandbox that writes before each."""

    def stored() -> int:
        return int(
            run(
                ["du", "--summarize", "--block-size=1", host.home / "images"], env=host.env
            ).out.split()[0]
        )

    host = bench.cleanup.enter_context(Host())
    sandbox, before, elapsed = host.serve().create(timeout=3600), stored(), 0.0
    for number in range(count):
        sh(sandbox, f"head -c {1 << 19} /dev/urandom > /file-{number}")
        elapsed += milliseconds(sandbox.snapshot_filesystem)
    name = f"{count} snapshots"
    return Figure(name, [elapsed]), Figure(name, [(stored() - before) / (1 << 20)], "MiB")


def series(bench: Bench) -> Iterator[Line]:
    count = bench.size(40, quick=8)
    few, many = _series(bench, count), _series(bench, 10 * count)
    for cost, ours, other in zip(("Time", "Disk"), many, few, strict=True):
        work = f"{cost} for {10 * count} snapshots of one sandbox, with 0.5 MiB written before each"
        yield Line(work, ours, other, at_most=12)


def _without_extras(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """Leaves out what varies most between machines, and can run to gigabytes."""
    return None if Path(entry.name).name in ("site-packages", "__pycache__") else entry


def pull(bench: Bench) -> Iterator[Line]:
    host = bench.cleanup.enter_context(Host(busybox=False, env={"SANDLOT_PULL": "missing"}))
    podman = Peers(host.folder, bench.cleanup).podman
    registry = bench.cleanup.enter_context(Registry(host.folder))
    # Real files, from the interpreter's standard library and the SDK.
    folders = [Path(os.__file__).parent, Path(modal.__file__).parent]
    layout, files, size = Layout(host.folder), 0, 0
    for folder in folders[1:] if bench.quick else folders:
        archive = host.folder / "files.tar"
        with tarfile.open(archive, "w") as tar:
            tar.add(folder, folder.name, filter=_without_extras)
            files += len(tar.getmembers())
        size += archive.stat().st_size
        layout.add_layer(archive.read_bytes())
    tag = registry.push(layout.source, "pulled:latest")

    def ours() -> float:
        os.sync()
        elapsed = milliseconds(lambda: host.cli("image", "pull", tag))
        shutil.rmtree(host.home)
        return elapsed

    def theirs() -> float:
        os.sync()
        command = [*podman, "pull", "--quiet", "--tls-verify=false", tag]
        elapsed = milliseconds(lambda: peers.quietly(*command))
        peers.quietly(*podman, "rmi", tag)
        return elapsed

    figures = in_turn(bench.size(5, quick=1), {"sandlot": ours, "podman pull": theirs})
    work = f"Pull and unpack {size / 1e6:.0f} MB in {files:,} files, from a registry on loopback"
    yield Line(work, figures[0], figures[1], at_most=1)

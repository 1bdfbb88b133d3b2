import shutil
import tarfile
from contextlib import ExitStack

import pytest

from support import Host, base_env
from support.images import member, tar_of, write_files
from support.registry import Layout, Registry
from support.world import Namespace


@pytest.fixture
def unplugged():
    """Network and mount namespaces of the test's own, with loopback and no route."""
    with ExitStack() as cleanup:
        yield Namespace(cleanup)


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


@pytest.fixture
def puller(new_host, tmp_path) -> Host:
    """An empty home that may ask registries. Docker Hub's place is taken by a dead end."""
    env = {
        "SANDLOT_PULL": "missing",
        "SANDLOT_REGISTRY_MIRROR": base_env()["MODAL_SERVER_URL"],
        "DOCKER_CONFIG": str(tmp_path),
    }
    return new_host(busybox=False, env=env)


@pytest.fixture(scope="session")
def layered(tmp_path_factory) -> Layout:
    """Busybox under four layers with every kind of file, deletions and an opaque directory."""
    layout = Layout(tmp_path_factory.mktemp("layered"))
    folder = {"type": tarfile.DIRTYPE, "mode": 0o755}
    layout.add_layer(
        tar_of(
            member("data", **folder),
            *(member(f"data/{name}", **folder) for name in ("gone", "opaque", "becomes-file")),
            *(member(f"data/{name}/old", b"old") for name in ("gone", "opaque", "becomes-file")),
            *(member(f"data/{name}", b"old") for name in ("deleted", "changed", "becomes-folder")),
            member("data/owned", b"mine", uid=1000, gid=50, mode=0o640, mtime=86400),
            member("data/setuid", b"#!/bin/sh\n", mode=0o4755),
            member("data/second-name", type=tarfile.LNKTYPE, linkname="data/setuid"),
            member("data/link", type=tarfile.SYMTYPE, linkname="../etc//passwd"),
            member("data/pipe", type=tarfile.FIFOTYPE),
            member("data/sticky", type=tarfile.DIRTYPE, mode=0o1777),
            member("data/" + "long-" * 40 + "é", b"long"),
            member("data/whited-out", b"old"),
        )
    )
    data = layout.unpack("edit") / "data"
    for name in ("gone", "becomes-file"):
        shutil.rmtree(data / name)
    for name in ("deleted", "becomes-folder"):
        (data / name).unlink()
    write_files(data, {"changed": "new", "becomes-file": "new", "becomes-folder/new": "new"})
    layout.repack("edit")
    layout.insert("--opaque", write_files(layout.folder / "new", {"new": "new"}), "/data/opaque")
    layout.insert("--whiteout", "/data/whited-out")
    layout.configure(
        "--config.env=GREETING=hello there",
        "--config.workingdir=/data",
        "--config.entrypoint=env",
        *(f"--config.cmd={word}" for word in ("sh", "-c", 'echo "$GREETING from $PWD"')),
    )
    return layout


@pytest.fixture(scope="session")
def pushed(registry, layered) -> str:
    """The full name of `layered` in `registry`, where it is `layered:oci`."""
    return registry.push(layered.source, "layered:oci")

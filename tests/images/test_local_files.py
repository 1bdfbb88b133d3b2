"""`add_local_file`, `add_local_dir` and `add_local_python_source`, and the blobs beneath them."""

import hashlib
import os

import pytest

from support import covers, sh, unique
from support.images import from_registry, output, write_files

either_way = pytest.mark.parametrize("copy", [False, True], ids=["mounted", "copied"])


@covers("Image.add_local_file", "Image.add_local_dir", evidence="docs")
@either_way
def test_files_keep_their_content_and_mode(identity_daemon, tmp_path, copy):
    files = {"run.sh": "echo ran", "empty": "", "sub/é ü": "odd", "skip.log": "", ".wh.kept": "w"}
    write_files(tmp_path, files).joinpath("run.sh").chmod(0o755)
    image = (
        from_registry()
        .add_local_dir(tmp_path, "/tmp/app", copy=copy, ignore=["*.log"])
        .add_local_file(tmp_path / "sub/é ü", "/etc/group", copy=copy)
    )
    script = "cd /tmp/app; ./run.sh; cat empty sub/* /etc/group; echo; ls -A; stat -c %a /tmp"
    assert output(identity_daemon, image, script).split() == [
        *["ran", "oddodd"],
        *[".wh.kept", "empty", "run.sh", "sub"],
        "1777",
    ]


@covers("Image.add_local_python_source", evidence="docs")
@either_way
def test_python_source_lands_in_root(daemon, tmp_path, monkeypatch, copy):
    package = unique("package").replace("-", "_")
    write_files(tmp_path / package, {"__init__.py": "", "sub/a.py": "", "data.txt": ""})
    monkeypatch.syspath_prepend(tmp_path)
    image = from_registry().add_local_python_source(package, copy=copy)
    found = output(daemon, image, f"cd /root/{package}; find . -type f | sort")
    assert found.split() == ["./__init__.py", "./sub/a.py"]


@either_way
def test_a_changed_file_shows_and_a_sandboxs_writes_do_not(daemon, tmp_path, copy):
    def image():
        return from_registry().add_local_file(tmp_path / "f", "/f", copy=copy)

    write_files(tmp_path, {"f": "first"})
    assert output(daemon, image(), "cat /f; echo scribble > /f") == "first"
    assert output(daemon, image(), "cat /f") == "first"
    write_files(tmp_path, {"f": "second"})
    assert output(daemon, image(), "cat /f") == "second"


def test_later_steps_see_copied_files_and_snapshots_keep_mounted_ones(daemon, tmp_path):
    write_files(tmp_path, {"f": "local"})
    image = (
        from_registry()
        .add_local_file(tmp_path / "f", "/copied", copy=True)
        .run_commands("cp /copied /built")
        .add_local_file(tmp_path / "f", "/mounted")
    )
    snapshot = daemon.create(image=image).snapshot_filesystem()
    assert output(daemon, snapshot, "cat /built /mounted") == "locallocal"


@pytest.mark.parametrize("mebibytes", [5, pytest.param(512, marks=pytest.mark.slow)])
def test_a_large_file_streams_to_disk(host, mebibytes):
    daemon = host.serve()
    daemon.create()
    before = daemon.peak_memory()
    block, digest, path = os.urandom(1 << 20), hashlib.md5(), host.folder / "large"
    with path.open("wb") as file:
        for _ in range(mebibytes):
            file.write(block)
            digest.update(block)
    sandbox = daemon.create(image=from_registry().add_local_file(path, "/large"))
    assert sh(sandbox, "md5sum /large").out.split()[0] == digest.hexdigest()
    assert daemon.peak_memory() - before < 64 << 20

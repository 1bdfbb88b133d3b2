"""Input that is odd, slow or far too much, and that must cost the daemon and the host nothing."""

import base64
import hashlib
import json
import os
import socket
import tarfile
from contextlib import ExitStack
from urllib.parse import urlsplit

import modal
import pytest

from support import BUSYBOX, sh, unique, wait_until
from support.images import build_error, from_registry, member, tar_of, write_files
from support.wire import control

MEBIBYTE_IN_A = "ARG A=12345678\n" + "ARG A=$A$A\n" * 17


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (MEBIBYTE_IN_A + "ARG" + " B=$A" * 65 + "\nFROM BASE", "limit of 64 MiB"),
        ("FROM BASE\n" + MEBIBYTE_IN_A + "ARG" + " B=$A" * 65, "limit of 64 MiB"),
        ("FROM BASE\nENV" + " A=1" * 10_001, "limit of 10000 variables"),
    ],
    ids=["before FROM", "in a step", "variables"],
)
def test_a_dockerfiles_variables_are_bounded_in_all(daemon, tmp_path, text, cause):
    write_files(tmp_path, {"Dockerfile": text.replace("BASE", BUSYBOX)})
    image = modal.Image.from_dockerfile(tmp_path / "Dockerfile", context_dir=tmp_path)
    assert cause in build_error(daemon, image)


def test_more_stalled_uploads_than_threads_hold_nothing_else_up(host):
    daemon, count = host.serve(), 530
    digest = base64.b64encode(hashlib.sha256(b"ab").digest()).decode()
    blob = control(daemon, "BlobCreate", content_sha256_base64=digest, content_length=2)
    start = (
        f"PUT {urlsplit(blob.upload_url).path} HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\na"
    )
    with ExitStack() as connections:
        for _ in range(count):
            last = connections.enter_context(socket.create_connection(("127.0.0.1", daemon.port)))
            last.sendall(start.encode())
        wait_until(lambda: len(list(host.home.glob("daemons/*/*/.tmp*"))) >= count, "the uploads")
        assert sh(daemon.create(), "echo fine").out == "fine\n"
        last.sendall(b"b")
        assert last.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"


def test_a_saved_layers_size_may_stand_in_a_pax_record(daemon):
    """That is where `docker save` puts a size of 8 GiB or more."""
    layer, name = tar_of(member("file", b"text")), "a" * 64
    header, _ = member(f"{name}/layer.tar", pax_headers={"size": str(len(layer))})
    manifest = [{"Config": f"{name}.json", "Layers": [header.name]}]
    rest = tar_of(
        member(f"{name}.json", b"{}"), member("manifest.json", json.dumps(manifest).encode())
    )
    tag = unique()
    daemon.cli("image", "import", tag, daemon.host.write(tag, header.tobuf() + layer + rest))
    sandbox = daemon.create(image=from_registry(tag))
    assert sandbox.filesystem.read_text("/file") == "text"


def test_save_replaces_no_link_and_no_special_file(host):
    pipe, link, file = (host.folder / name for name in ("pipe", "link", "file"))
    os.mkfifo(pipe)
    assert "not a regular file" in host.cli("image", "save", pipe, check=False).err
    assert pipe.is_fifo()

    file.touch()
    link.symlink_to(file)
    host.cli("image", "save", link)
    assert link.is_symlink() and tarfile.is_tarfile(file)

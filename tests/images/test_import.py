"""`sandlot image import`, of sound archives and of bad ones."""

import bz2
import gzip
import lzma
import subprocess
import tarfile

import pytest

from support import BUSYBOX, busybox_tar
from support.images import from_registry, member, output, stored_layers, tags, tar_of
from support.registry import skopeo_copy


def zstd(data: bytes) -> bytes:
    return subprocess.run(["zstd", "-1"], input=data, capture_output=True, check=True).stdout


def import_error(host, archive: bytes) -> str:
    result = host.cli("image", "import", "bad", host.write("bad.tar", archive), check=False)
    assert result.code == 1 and "bad.tar" in result.err
    assert "bad:latest" not in tags(host)
    return result.err


def test_a_root_filesystem_in_any_compression(host):
    daemon = host.serve()
    for compress in (gzip.compress, bz2.compress, lzma.compress, zstd):
        name = compress.__module__.replace(".", "-")
        host.cli("image", "import", name, host.write("f", compress(tar_of(member(name, b"x")))))
        sandbox = daemon.create(image=from_registry(name))
        assert sandbox.filesystem.read_text(f"/{name}") == "x"


def test_an_archive_on_standard_input(host):
    command = host.command("image", "import", "docker.io/library/piped:1", "-")
    subprocess.run(command, env=host.env, input=busybox_tar(), check=True)
    assert output(host.serve(), from_registry("piped:1"), "echo hello") == "hello\n"


@pytest.mark.parametrize(
    ("kind", "compress"),
    [("docker-archive", bytes), ("docker-archive", zstd), ("oci-archive", gzip.compress)],
)
def test_saved_images_keep_their_layers_and_settings(host, layered, kind, compress):
    path = host.folder / "saved.tar"
    skopeo_copy(layered.source, f"{kind}:{path}:saved:1")
    host.cli("image", "import", "saved", host.write("packed", compress(path.read_bytes())))
    script = "echo $GREETING; ls opaque; ! ls deleted"
    assert output(host.serve(), from_registry("saved"), script) == "hello there\nnew\n"
    assert "cut short" in import_error(host, path.read_bytes()[:200_000])


@pytest.mark.parametrize(
    "make_archive",
    [
        lambda: b"",
        lambda: b"not an archive\n" * 100,
        lambda: busybox_tar()[:100_000],
        lambda: gzip.compress(busybox_tar(), 1)[:-100],
        lambda: gzip.compress(tar_of(member("f")))[:-8] + b"wrongsum",
    ],
    ids=["empty", "text", "cut tar", "cut gzip", "bad checksum"],
)
def test_a_corrupt_archive_leaves_nothing(host, make_archive):
    layers = stored_layers(host)
    assert "archive" in import_error(host, make_archive())
    assert stored_layers(host) == layers and tags(host) == {f"{BUSYBOX}:latest"}


def test_no_name_or_link_leads_out_of_the_layer(new_host, identity):
    host = new_host(identity, busybox=False)
    victim = host.write("outside/victim", "untouched")
    outside = victim.parent
    outside.chmod(0o777)
    victim.chmod(0o666)
    climb = "../" * 20 + str(outside)[1:]

    assert "`..`" in import_error(host, tar_of(member(f"{climb}/victim", b"x")))
    for target in (str(victim), f"{climb}/victim"):
        link = member("link", type=tarfile.LNKTYPE, linkname=target)
        assert "victim" in import_error(host, tar_of(link, member("link", b"x")))

    contained = tar_of(
        member(f"{outside}/absolute", b"x"),
        member("up", type=tarfile.SYMTYPE, linkname=climb),
        member("up/through-link", b"x"),
        member("up/.wh.victim"),
        member("over", type=tarfile.SYMTYPE, linkname=str(victim)),
        member("over", b"x"),
    )
    host.cli("image", "import", "contained", host.write("contained.tar", contained))
    inside = host.serve().create(image=from_registry("contained")).filesystem
    assert [file.name for file in inside.list_files(str(outside))] == ["absolute", "through-link"]
    assert list(outside.iterdir()) == [victim] and victim.read_text() == "untouched"


def test_a_layer_past_the_size_limit_is_refused(host):
    header = member("huge", size=257 << 30)[0].tobuf(tarfile.GNU_FORMAT)
    assert f"limit of {256 << 30} bytes" in import_error(host, header + bytes(10240))

"""A volume's files, as a client outside any sandbox reaches them."""

import asyncio
import io
import random
import time

import modal
import pytest
from modal.exception import InvalidError, NotFoundError

from support import covers, sh
from support.volumes import new_volume, paths, read, texts, upload

MIB = 1 << 20


@covers("Volume.batch_upload", "Volume.read_file", evidence="sdk docs")
def test_uploads_keep_their_contents_and_modes(daemon, any_volume, tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/a b é.txt").write_bytes(b"one\r\n")
    (tmp_path / "empty").touch()
    with any_volume.batch_upload() as batch:
        batch.put_directory(tmp_path, "/tree")
        batch.put_file(io.BytesIO(b"echo ran"), "tool", mode=0o750)
    expected = {"tool": "echo ran", "tree/deep/a b é.txt": "one\r\n", "tree/empty": ""}
    assert texts(any_volume) == expected
    sb = daemon.create(volumes={"/v": any_volume})
    assert sh(sb, "/v/tool; stat -c '%a %U' /v/tool").out == "ran\n750 root\n"


@covers("Volume.read_file_into_fileobj", evidence="sdk")
def test_a_file_of_several_blocks_keeps_its_zeros(any_volume):
    noise = random.Random(1).randbytes(MIB)
    data = noise + bytes(15 * MIB) + noise + bytes(7 * MIB) + b"tail" + bytes(100)
    upload(any_volume, {"file": data})
    assert read(any_volume, "/file") == data
    received = io.BytesIO()
    assert any_volume.read_file_into_fileobj("file", received) == len(data)
    assert received.getvalue() == data


def test_a_batch_that_clashes_adds_nothing_unless_it_is_forced(any_volume):
    upload(any_volume, {"old": "1"})
    with pytest.raises(FileExistsError, match="/old"):
        upload(any_volume, {"new": "2", "old": "2"})
    assert texts(any_volume) == {"old": "1"}
    upload(any_volume, {"new": "2", "old": "2"}, force=True)
    assert texts(any_volume) == {"new": "2", "old": "2"}


@pytest.mark.parametrize(
    ("path", "problem"),
    [
        ("folder", "is a directory"),
        ("folder/file/below", "is not a directory"),
        ("../outside", "leads out of the volume"),
        ("x" * 256, "more than 255 bytes"),
        ("d/" * 256 + "file", "at most 256 levels"),
        ("/".join(["x" * 255] * 17), "longer than 4095 bytes"),
    ],
    ids=lambda text: text[:20],
)
def test_an_upload_to_a_bad_path_is_refused_whole(volume, path, problem):
    upload(volume, {"folder/file": "1"})
    with pytest.raises(InvalidError, match=problem):
        upload(volume, {"a": "2", path: "2"}, force=True)
    assert texts(volume) == {"folder/file": "1"}


@covers("Volume.listdir", "Volume.iterdir", evidence="sdk docs")
def test_listings_have_paths_from_the_root(any_volume):
    assert any_volume.listdir("/") == []
    upload(any_volume, {"a/b/c": "123", "a/d": "", "e": ""})
    assert [(entry.path, entry.type.name) for entry in any_volume.listdir("/a/")] == [
        ("a/b", "DIRECTORY"),
        ("a/d", "FILE"),
    ]
    assert [entry.path for entry in any_volume.iterdir("")] == ["a", "a/b", "a/b/c", "a/d", "e"]
    [file] = any_volume.listdir("a/b/c")
    assert (file.path, file.size) == ("a/b/c", 3)
    assert abs(file.mtime - time.time()) < 600
    with pytest.raises(NotFoundError, match="No such file"):
        any_volume.listdir("missing")


def test_a_long_listing_comes_whole(daemon, volume):
    script = "cd /v; seq -w 5000 | xargs touch"
    daemon.create("sh", "-c", script, volumes={"/v": volume}).wait()
    assert paths(volume) == [f"{number:04}" for number in range(1, 5001)]


def test_only_a_regular_file_can_be_read(volume):
    upload(volume, {"folder/file": ""})
    with pytest.raises(FileNotFoundError, match="missing"):
        read(volume, "missing")
    with pytest.raises(InvalidError, match="is a directory"):
        read(volume, "folder")


@covers("Volume.remove_file", evidence="sdk docs")
def test_a_folder_with_files_is_removed_only_recursively(any_volume):
    upload(any_volume, {"a/b": "", "c": "", "d": ""})
    any_volume.remove_file("/c")
    with pytest.raises(FileNotFoundError):
        any_volume.remove_file("/c")
    with pytest.raises(InvalidError, match="recursively"):
        any_volume.remove_file("a")
    any_volume.remove_file("a", recursive=True)
    assert paths(any_volume) == ["d"]
    any_volume.remove_file("/", recursive=True)
    assert paths(any_volume) == []


@covers("Volume.copy_files", evidence="sdk docs")
def test_files_are_copied_as_cp_does(any_volume):
    upload(any_volume, {"a": "1", "folder/b": "2"})
    any_volume.copy_files(["a"], "renamed")
    any_volume.copy_files(["a"], "folder")
    any_volume.copy_files(["a", "folder/b"], "new")
    expected = {"a": "1", "folder/a": "1", "folder/b": "2", "new/a": "1", "new/b": "2"}
    with pytest.raises(NotFoundError, match="missing"):
        any_volume.copy_files(["a", "missing"], "other")
    with pytest.raises(InvalidError, match="recursively"):
        any_volume.copy_files(["folder"], "other")
    assert texts(any_volume) == expected | {"renamed": "1"}


def test_a_v2_volume_copies_folders(volume):
    upload(volume, {"a/b/c": "1"})
    volume.copy_files(["a"], "copy", recursive=True)
    volume.copy_files(["a"], "copy", recursive=True)
    with pytest.raises(InvalidError, match="into itself"):
        volume.copy_files(["a"], "a/b", recursive=True)
    assert texts(volume) == {"a/b/c": "1", "copy/a/b/c": "1", "copy/b/c": "1"}


@pytest.mark.parametrize("version", [1, 2])
def test_the_calls_work_through_aio(daemon, version):
    name = new_volume(version).name

    async def use() -> tuple[list[str], bytes]:
        volume = modal.Volume.from_name(name)
        async with volume.batch_upload.aio() as batch:
            batch.put_file(io.BytesIO(b"text"), "first")
        await asyncio.gather(*(volume.copy_files.aio(["first"], copy) for copy in "abcde"))
        await volume.remove_file.aio("first")
        names = [entry.path async for entry in volume.iterdir.aio("/")]
        return names, b"".join([chunk async for chunk in volume.read_file.aio("e")])

    assert asyncio.run(use()) == (list("abcde"), b"text")

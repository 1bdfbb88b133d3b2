"""Parts of the protocol that the SDKs use only in passing, and requests that they never send."""

import hashlib
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from grpclib import GRPCError

from support.volumes import new_volume, paths, upload
from support.wire import control

BLOCK = 8 << 20


def http(url: str, method: str = "GET", data: bytes | None = None) -> bytes:
    with build_opener(ProxyHandler({})).open(Request(url, data, method=method)) as response:
        return response.read()


def plan(daemon, volume, **fields):
    return control(daemon, "VolumeGetFile2", volume_id=volume.object_id, path="file", **fields)


def test_a_range_is_cut_where_blocks_end(daemon):
    volume = new_volume(2)
    upload(volume, {"file": bytes(BLOCK - 2) + b"abcdef"})
    reply = plan(daemon, volume, start=BLOCK - 2, len=5)
    assert (reply.size, reply.start, reply.len) == (BLOCK + 4, BLOCK - 2, 5)
    assert [http(url) for url in reply.get_urls] == [b"ab", b"cde"]
    assert not plan(daemon, volume, start=2**64 - 1, len=2**64 - 1).get_urls


def test_a_download_gets_the_file_as_it_was_when_it_began(daemon):
    volume = new_volume()
    upload(volume, {"file": "first"})
    [url] = plan(daemon, volume).get_urls
    for text in ("second", "third", "fourth"):
        upload(volume, {"file": text}, force=True)
    assert http(url) == b"first"


def test_a_url_opens_only_its_own_block(daemon):
    volume = new_volume()
    upload(volume, {"file": "text"})
    [whole], [part] = plan(daemon, volume).get_urls, plan(daemon, volume, len=1).get_urls
    assert daemon.variables["MODAL_TOKEN_SECRET"] not in whole
    with pytest.raises(HTTPError, match="401"):
        http(f"{whole.rpartition('/')[0]}/{part.rpartition('/')[2]}")
    assert http(part) == b"t"


def test_blocks_that_do_not_make_up_the_file_are_refused(daemon):
    volume = new_volume(2)
    data = volume.object_id.encode()

    def put(size: int, digest: bytes = hashlib.sha256(data).digest()):
        files = [{"path": "file", "size": size, "blocks": [{"contents_sha256": digest}]}]
        return control(daemon, "VolumePutFiles2", volume_id=volume.object_id, files=files)

    [missing] = put(len(data)).missing_blocks
    with pytest.raises(HTTPError, match="400"):
        http(missing.put_url, "PUT", b"something else")
    http(missing.put_url, "PUT", data)
    for size in (0, len(data) - 1, BLOCK + 1, 2**64 - 1):
        with pytest.raises(GRPCError, match="do not make up"):
            put(size)
    with pytest.raises(GRPCError, match="not a SHA-256"):
        put(len(data), b"short")
    assert paths(volume) == []
    assert not put(len(data)).missing_blocks
    assert paths(volume) == ["file"]


def test_a_download_of_more_than_1_tib_is_refused(daemon):
    volume = new_volume()
    daemon.create("truncate", "-s", str(2**40 + 1), "/v/file", volumes={"/v": volume}).wait()
    with pytest.raises(GRPCError, match="limit of 1 TiB"):
        plan(daemon, volume)
    assert [http(url) for url in plan(daemon, volume, start=2**40).get_urls] == [b"\0"]

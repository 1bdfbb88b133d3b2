"""What the upload RPCs and the blob URLs accept, apart from any SDK."""

import base64
import hashlib
import http.client
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from grpclib import GRPCError, Status

from support import unique
from support.wire import control


def send(method: str, url: str, body: bytes | None = None) -> tuple[int, bytes]:
    parts = urlsplit(url)
    with closing(http.client.HTTPConnection(parts.netloc)) as connection:
        connection.request(method, parts.path, body)
        reply = connection.getresponse()
        return reply.status, reply.read()


def create_blob(daemon, content: bytes, **fields):
    digest = base64.b64encode(hashlib.sha256(content).digest()).decode()
    fields = {"content_sha256_base64": digest, "content_length": len(content)} | fields
    return control(daemon, "BlobCreate", **fields)


def refusal(call, *arguments, **fields) -> GRPCError:
    with pytest.raises(GRPCError) as refused:
        call(*arguments, **fields)
    return refused.value


def test_a_blob_url_opens_one_method_on_one_content(daemon):
    content = unique().encode()
    blob, other = create_blob(daemon, content), create_blob(daemon, b"other")
    assert daemon.variables["MODAL_TOKEN_SECRET"] not in blob.upload_url
    assert send("PUT", blob.upload_url, b"other")[0] == 400
    assert refusal(control, daemon, "BlobGet", blob_id=blob.blob_id).status == Status.NOT_FOUND

    assert send("PUT", blob.upload_url, content)[0] == 200
    download = control(daemon, "BlobGet", blob_id=blob.blob_id).download_url
    assert send("GET", download) == (200, content)
    assert send("GET", blob.upload_url)[0] == send("PUT", download, content)[0] == 401
    assert send("GET", download.replace(blob.blob_id[3:], other.blob_id[3:]))[0] == 401


def test_a_blob_past_the_limit_is_refused_before_it_is_sent(daemon):
    assert create_blob(daemon, b"", content_length=256 << 30).upload_url
    assert "256 GiB" in refusal(create_blob, daemon, b"", content_length=(256 << 30) + 1).message


def test_a_file_must_have_its_hash_and_a_path_inside_the_root(daemon):
    content = unique().encode()
    digest = hashlib.sha256(content).hexdigest()

    def mount(path: str):
        return control(daemon, "MountGetOrCreate", files=[{"filename": path, "sha256_hex": digest}])

    assert "SHA-256" in refusal(control, daemon, "MountPutFile", sha256_hex="../x").message
    wrong = refusal(control, daemon, "MountPutFile", sha256_hex=digest, data=b"other")
    assert "as announced" in wrong.message
    assert refusal(mount, "/f").status == Status.NOT_FOUND

    assert control(daemon, "MountPutFile", sha256_hex=digest, data=content).exists
    assert mount("/f").mount_id
    for path in ("/../f", "/", "/a\0"):
        assert refusal(mount, path).status == Status.INVALID_ARGUMENT

"""Pulls from registries that limit, break, challenge and stall, played by fronts on loopback."""

import base64
import json
import os
import socket
import threading
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.images import from_registry, member, tags, tar_of
from support.registry import OCI_MANIFEST, digest_of, front

LAYER = tar_of(member("large", os.urandom(1 << 20)))
CONFIG = b'{"config": {"Env": null}}'


def descriptor(kind: str, blob: bytes) -> dict:
    media_type = f"application/vnd.oci.image.{kind}"
    return {"mediaType": media_type, "digest": digest_of(blob), "size": len(blob)}


FIELDS = {
    "config": descriptor("config.v1+json", CONFIG),
    "layers": [descriptor("layer.v1.tar", LAYER)],
}
MANIFEST = json.dumps({"schemaVersion": 2, "mediaType": OCI_MANIFEST, **FIELDS}).encode()
BLOBS = {digest_of(blob): blob for blob in (LAYER, CONFIG, MANIFEST)}


def serve(request) -> None:
    """Has one small image under every name."""
    body = BLOBS.get(request.path.rsplit("/", 1)[1], MANIFEST)
    request.reply(200, body, {"Docker-Content-Digest": digest_of(body)})


def challenge(request) -> None:
    realm = f'Bearer realm="http://{request.server.host}/token",service="test"'
    request.reply(401, headers={"WWW-Authenticate": realm})


def with_tokens(issue):
    def answer(request):
        if request.path.startswith("/token"):
            issue(request)
        elif request.headers["Authorization"] == "Bearer ticket":
            serve(request)
        else:
            challenge(request)

    return answer


def ticket(request) -> None:
    request.reply(200, b'{"access_token": "ticket"}')


def pull(host, server, *options, **settings):
    return host.cli("image", "pull", f"{server.host}/image", *options, **settings)


def pull_error(host, server) -> str:
    result = pull(host, server, check=False)
    assert result.code == 1, result
    return result.err


def test_many_builds_at_once_share_one_look_up_and_a_refresh_asks_with_head(puller):
    served = []

    def answer(request):
        if request.headers["Authorization"] and "/manifests/" in request.path:
            served.append(request.command)
        with_tokens(ticket)(request)

    with front(answer) as server, ThreadPoolExecutor(20) as pool:
        app, tag = puller.serve().app(), f"{server.host}/image"
        assert len([*pool.map(lambda _: from_registry(tag).build(app), range(20))]) == 20
        assert served == ["GET"]
        assert sum(path.startswith("/token") for path in server.paths) == 1
        pull(puller, server)
        assert served == ["GET", "HEAD"]


@pytest.mark.parametrize("status", [503, 429])
def test_a_token_service_is_tried_again_and_its_words_are_shown(puller, status):
    def issue(request):
        if failures:
            request.reply(failures.pop(), b'{"details": "come back later"}')
        else:
            ticket(request)

    with front(with_tokens(issue)) as server:
        failures = [status] * 4
        refusal = pull_error(puller, server)
        assert "come back later" in refusal and "denied" not in refusal
        failures = [status]
        pull(puller, server)


@pytest.mark.slow
def test_retry_after_is_waited_for_within_a_bound_and_a_stored_image_serves(puller):
    def answer(request):
        if wait := ready - time.monotonic() > 0 and round(ready - time.monotonic() + 0.5):
            request.reply(429, b"over the quota", {"Retry-After": wait})
        else:
            serve(request)

    with front(answer) as server:
        ready = time.monotonic() + 3600
        assert "over the quota" in pull_error(puller, server)
        ready = time.monotonic() + 4
        pulled = pull(puller, server).out
        ready = time.monotonic() + 3600
        again = pull(puller, server)
    assert again.out == pulled and "using the stored" in again.err


def test_a_download_that_keeps_breaking_is_resumed(puller):
    def answer(request):
        if digest_of(LAYER) not in request.path:
            return serve(request)
        start = int((request.headers["Range"] or "bytes=0-")[6:-1])
        headers = {
            "Content-Length": len(LAYER) - start,
            "Content-Range": f"bytes {start}-{len(LAYER) - 1}/{len(LAYER)}",
        }
        request.reply(206 if start else 200, LAYER[start : start + 150_000], headers)

    with front(answer) as server:
        pull(puller, server)
    assert tags(puller) == {f"{server.host}/image:latest"}


@pytest.mark.slow
def test_a_connection_that_times_out_once_is_tried_again(puller):
    """While a listener's queue is full, the kernel drops the first packet of each connection."""
    with front(serve, start=False) as server:
        server.socket.listen(0)
        with socket.create_connection(server.server_address):
            threading.Timer(7, server.start).start()
            time.sleep(0.1)
        pull(puller, server)


def test_any_request_may_be_challenged(puller):
    issued = []

    def answer(request):
        if request.path.startswith("/token"):
            issued.append(f"once-{len(issued)}")
            request.reply(200, json.dumps({"token": issued[-1]}).encode())
        elif request.path == "/v2/":
            request.reply(200)
        elif issued and request.headers["Authorization"] == f"Bearer {issued[-1]}":
            issued.append("used")
            serve(request)
        else:
            challenge(request)

    with front(answer) as server:
        pull(puller, server)
    assert issued.count("used") == 3


def test_an_identity_token_is_traded_for_an_access_token(puller, tmp_path):
    def issue(request):
        length = int(request.headers["Content-Length"] or 0)
        form = dict(urllib.parse.parse_qsl(request.rfile.read(length).decode()))
        wanted = {"grant_type": "refresh_token", "refresh_token": "long-lived", "service": "test"}
        ticket(request) if form.items() >= wanted.items() else request.reply(401)

    with front(with_tokens(issue)) as server:
        login = {"auth": base64.b64encode(b"0000:").decode(), "identitytoken": "long-lived"}
        (tmp_path / "config.json").write_text(json.dumps({"auths": {server.host: login}}))
        pull(puller, server)


@pytest.mark.parametrize(
    "config", [{"auths": None}, {"credsStore": "empty"}, {"credsStore": "absent"}]
)
def test_a_docker_configuration_without_a_login_pulls_anonymously(puller, tmp_path, config):
    def issue(request):
        request.reply(401) if request.headers["Authorization"] else ticket(request)

    helper = """#!/bin/sh\necho '{"Username": "", "Secret": ""}'\n"""
    puller.write("docker-credential-empty", helper).chmod(0o755)
    (tmp_path / "config.json").write_text(json.dumps(config))
    with front(with_tokens(issue)) as server:
        pull(puller, server, env={"PATH": f"{puller.folder}:/usr/bin:/bin"})


def test_a_host_that_blobs_are_redirected_to_cannot_ask_for_the_login(puller, tmp_path):
    def redirect(request):
        if "/blobs/" in request.path:
            request.reply(307, headers={"Location": f"http://{storage.host}{request.path}"})
        else:
            serve(request)

    with front(with_tokens(ticket)) as storage, front(redirect) as server:
        assert "denied access" in pull_error(puller, server)
    assert not any(path.startswith("/token") for path in storage.paths)


def test_a_registry_on_loopback_is_reached_without_the_proxy(puller):
    with front(serve) as server, front(lambda request: request.reply(502)) as proxy:
        variables = dict.fromkeys(["HTTP_PROXY", "http_proxy"], f"http://{proxy.host}")
        pull(puller, server, env=variables | {"NO_PROXY": "", "no_proxy": ""})
    assert not proxy.paths


def test_docker_hub_is_asked_for_by_its_registry_name_through_a_socks_proxy(unplugged, new_host):
    """The namespace has no route, and the proxy refuses whatever it is asked for."""
    proxy = """if True:
        import socket, subprocess, sys
        server = socket.create_server(("127.0.0.1", 1080))
        pull = subprocess.Popen(sys.argv[1:])
        client = server.accept()[0]
        server.close()
        client.recv(16); client.send(b"\\5\\0")
        print(client.recv(300)[5:-2].decode()); client.send(b"\\5\\2\\0\\1" + bytes(6))
        pull.wait()
    """
    host = new_host(busybox=False, wrap=[*unplugged.wrap, "python3", "-c", proxy])
    variables = dict.fromkeys(["HTTPS_PROXY", "https_proxy"], "socks5h://127.0.0.1:1080")
    variables |= {"SANDLOT_PULL": "missing", "SANDLOT_REGISTRY_MIRROR": ""}
    assert host.cli("image", "pull", "me/app", env=variables).out == "registry-1.docker.io\n"


def test_a_manifest_past_the_limit_is_refused_without_being_read_to_its_end(puller):
    def answer(request):
        request.reply(200, b" " * (17 << 20), {"Content-Length": 1 << 40})

    with front(answer) as server:
        assert "manifest passes the limit of 16 MiB" in pull_error(puller, server)


def test_a_manifest_must_have_the_digest_that_names_it(puller):
    with front(serve) as server:
        result = puller.cli("image", "pull", f"{server.host}/a@{digest_of(b'other')}", check=False)
    assert "do not have the digest" in result.err


def test_an_artifact_that_is_no_image_is_named(puller):
    chart = FIELDS["config"] | {"mediaType": "application/vnd.cncf.helm.config.v1+json"}
    manifest = json.dumps(FIELDS | {"config": chart}).encode()
    with front(lambda request: request.reply(200, manifest)) as server:
        assert "not a container image" in pull_error(puller, server)

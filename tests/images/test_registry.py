"""Pulls, from a real registry on loopback."""

import base64
import json
import os
import platform
import subprocess
import threading

import modal
import pytest

from support import covers, refuses
from support.certificates import self_signed
from support.images import build_error, from_registry, member, output, stored_layers, tags, tar_of
from support.registry import (
    PASSWORD,
    USER,
    Layout,
    Registry,
    digest_of,
    front,
    skopeo_copy,
    tool,
)

pytestmark = pytest.mark.slow

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
OWNERS = "%u:%g" if os.geteuid() == 0 else ""
DESCRIBE_TREE = f"""
    tops="bin data home usr"
    busybox find $tops -type d | busybox xargs busybox stat -c '%n %a {OWNERS}'
    busybox find $tops ! -type d | busybox xargs busybox stat -c '%n %F %a {OWNERS} %h %s %Y'
    busybox find data -type l | busybox xargs -n 1 busybox readlink
    busybox find $tops -type f | busybox xargs busybox sha256sum
"""


@pytest.fixture(scope="module")
def expected_tree(layered) -> list[str]:
    root = layered.unpack("expected")
    return sorted(tool("sh", "-c", f"cd {root}; {DESCRIBE_TREE}").splitlines())


@pytest.fixture(scope="module")
def private_image(tmp_path_factory, layered):
    with Registry(tmp_path_factory.mktemp("private"), password=True) as registry:
        yield registry.push(layered.source, "private:latest")


def with_version(folder, text: str) -> str:
    folder.mkdir()
    return Layout(folder).add_layer(tar_of(member("version", text.encode()))).source


def pull_error(host, *arguments) -> str:
    result = host.cli("image", "pull", *arguments, check=False)
    assert result.code == 1, result
    return result.err


@covers("Image.from_registry", evidence="docs")
@pytest.mark.parametrize("layer_type", ["oci.*gzip", "docker.*gzip", "oci.*zstd"])
def test_a_pulled_tree_equals_what_umoci_unpacks(
    puller, registry, layered, expected_tree, layer_type, tmp_path
):
    family, compression = layer_type.split(".*")
    source = f"oci:{tmp_path}/copy:latest"
    skopeo_copy(layered.source, f"dir:{tmp_path}/plain", "--dest-decompress")
    skopeo_copy(f"dir:{tmp_path}/plain", source, "--dest-compress-format", compression)
    name = f"{family}-{compression}:latest"
    options = ["--format", "v2s2"] if family == "docker" else ["--preserve-digests"]
    tag = registry.push(source, name, *options)
    for layer in json.loads(registry.manifest(name))["layers"]:
        assert family in layer["mediaType"] and compression in layer["mediaType"]

    tree = output(puller.serve(), from_registry(tag), f"cd /; {DESCRIBE_TREE}")
    assert sorted(tree.splitlines()) == expected_tree
    assert "data/opaque/new" in tree and "/old" not in tree and "whited-out" not in tree


def test_an_image_keeps_its_env_workdir_entrypoint_and_cmd(puller, pushed):
    daemon = puller.serve()
    assert daemon.create(image=from_registry(pushed)).stdout.read() == "hello there from /data\n"
    given = daemon.create("X=1", "sh", "-c", "echo $X", image=from_registry(pushed))
    assert given.stdout.read() == "1\n"


def test_a_digest_names_an_image(puller, registry, pushed):
    digest = digest_of(registry.manifest("layered:oci"))
    by_digest = puller.cli("image", "pull", f"{registry.host}/layered@{digest}").out
    assert by_digest == puller.cli("image", "pull", pushed).out
    assert "not found" in pull_error(puller, f"{registry.host}/layered@{digest_of(b'other')}")


def test_an_index_gives_this_machines_image_or_names_what_it_has(puller, registry, tmp_path):
    for name in ("ours", "theirs"):
        registry.push(with_version(tmp_path / name, name), f"multi:{name}")
    both = registry.push_index("multi:both", {"s390x": "multi:theirs", ARCHITECTURE: "multi:ours"})
    foreign = registry.push_index("multi:foreign", {"s390x": "multi:theirs"})
    daemon = puller.serve()
    assert output(daemon, from_registry(both), "cat /version") == "ours"
    assert 'only for ["linux/s390x"]' in build_error(daemon, from_registry(foreign))


def test_images_share_their_common_layers(puller, registry, pushed, tmp_path):
    puller.cli("image", "pull", pushed)
    before = stored_layers(puller)
    registry.push(with_version(tmp_path / "other", "other"), "other:latest")
    with front(lambda request: request.pass_to(registry)) as counter:
        puller.cli("image", "pull", f"{counter.host}/other")
    assert len(stored_layers(puller) - before) == 1
    assert sum("/blobs/" in path for path in counter.paths) == 2, "the settings and one layer"


@covers("Image.from_registry(secret=)", evidence="docs")
def test_a_secret_logs_in(puller, private_image):
    def image(password: str):
        login = {"REGISTRY_USERNAME": USER, "REGISTRY_PASSWORD": password}
        return from_registry(private_image, secret=modal.Secret.from_dict(login))

    daemon = puller.serve()
    assert "denied access" in build_error(daemon, from_registry(private_image))
    refusal = build_error(daemon, image("wrong horse"))
    assert "denied access" in refusal and "wrong horse" not in refusal
    assert output(daemon, image(PASSWORD), "cat changed") == "new"
    assert PASSWORD not in daemon.log()


@covers("Image.from_gcp_artifact_registry", evidence="docs")
def test_a_google_service_account_logs_in_as_its_json_key(puller, registry, pushed):
    key = '{"type": "service_account"}'
    login = "Basic " + base64.b64encode(f"_json_key:{key}".encode()).decode()

    def demand_key(request):
        if request.headers["Authorization"] == login:
            request.pass_to(registry)
        else:
            request.reply(401, headers={"WWW-Authenticate": 'Basic realm="test"'})

    with front(demand_key) as google:
        daemon, tag = puller.serve(), f"{google.host}/layered:oci"
        assert "denied access" in build_error(daemon, from_registry(tag))
        secret = modal.Secret.from_dict({"SERVICE_ACCOUNT_JSON": key})
        image = modal.Image.from_gcp_artifact_registry(tag, secret)
        assert output(daemon, image, "cat changed") == "new"


@refuses("Image.from_aws_ecr")
def test_aws_keys_are_refused_with_the_way_to_log_in(daemon):
    keys = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"], "x")
    image = modal.Image.from_aws_ecr("ecr.invalid/app", modal.Secret.from_dict(keys))
    with pytest.raises(modal.exception.UnimplementedError, match="get-login-password"):
        image.build(daemon.app())


@pytest.mark.parametrize("kept_in", ["file", "helper"])
def test_the_users_docker_login_is_used(puller, private_image, tmp_path, kept_in):
    host = private_image.split("/")[0]
    assert "log in with Docker" in pull_error(puller, private_image)
    if kept_in == "file":
        auth = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        config = {"auths": {f"https://{host}/v1/": {"auth": auth}}}
    else:
        login = json.dumps({"Username": USER, "Secret": PASSWORD})
        helper = f"#!/bin/sh\n[ $(cat) = {host} ] && echo '{login}'\n"
        puller.write("docker-credential-test", helper).chmod(0o755)
        config = {"credsStore": "test"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    puller.cli("image", "pull", private_image, env={"PATH": f"{puller.folder}:/usr/bin:/bin"})
    assert tags(puller) == {private_image}


def test_a_registry_that_hands_out_tokens(puller, registry, pushed):
    def demand_token(request):
        if request.path.startswith("/token?"):
            request.reply(200, b'{"token": "ticket"}')
        elif request.headers["Authorization"] == "Bearer ticket":
            request.pass_to(registry)
        else:
            challenge = f'Bearer realm="http://{request.server.host}/token",service="test"'
            request.reply(401, headers={"WWW-Authenticate": challenge})

    with front(demand_token) as guarded:
        puller.cli("image", "pull", f"{guarded.host}/layered:oci")
    assert any("repository%3Alayered%3Apull" in path for path in guarded.paths)
    assert tags(puller) == {f"{guarded.host}/layered:oci"}


@pytest.mark.parametrize("fault", ["server error", "rate limit", "cut short"])
def test_a_request_that_fails_once_is_tried_again(puller, registry, pushed, fault):
    def fail_once(request):
        if request.path == "/v2/" or request.server.paths.count(request.path) > 1:
            request.pass_to(registry)
        elif fault == "cut short":
            request.pass_to(registry, lambda body: body[: len(body) // 2])
        else:
            request.reply(503 if fault == "server error" else 429)

    with front(fail_once) as flaky:
        puller.cli("image", "pull", f"{flaky.host}/layered:oci")
    assert tags(puller) == {f"{flaky.host}/layered:oci"}


def test_a_layer_with_the_wrong_digest_is_never_stored(puller, registry, pushed):
    def tamper(request):
        request.pass_to(registry, lambda body: body[:-1] + b"!" if len(body) > 100_000 else body)

    with front(tamper) as liar:
        assert "digest" in pull_error(puller, f"{liar.host}/layered:oci").lower()
    assert not tags(puller) and not stored_layers(puller)


def test_a_kill_in_mid_pull_leaves_the_store_usable(puller, registry, pushed):
    stalled, killed = threading.Event(), threading.Event()
    last_layer = json.loads(registry.manifest("layered:oci"))["layers"][-1]["digest"]

    def stall(request):
        if last_layer in request.path and not killed.is_set():
            request.pass_to(registry, lambda body: body[:20])
            stalled.set()
            killed.wait()
        else:
            request.pass_to(registry)

    with front(stall) as slow:
        tag = f"{slow.host}/layered:oci"
        pull = subprocess.Popen(puller.command("image", "pull", tag), env=puller.env)
        try:
            assert stalled.wait(180)
        finally:
            pull.kill()
            pull.wait()
            killed.set()
        assert not tags(puller)
        assert output(puller.serve(), from_registry(tag), "cat changed") == "new"


def test_when_a_registry_is_asked(puller, registry, tmp_path):
    def version(*options, **image_options) -> str:
        image = from_registry(tag, **image_options)
        return output(puller.serve(*options), image, "cat /version")

    tag = registry.push(with_version(tmp_path / "1", "1"), "moving:latest")
    assert "--pull is set to never" in pull_error(puller, tag, "--pull", "never")
    assert "--offline is set" in pull_error(puller, tag, "--offline")
    assert version() == "1"
    registry.push(with_version(tmp_path / "2", "2"), "moving:latest")
    assert version() == "1"
    assert version("--pull", "always", "--offline") == "1"
    assert version("--pull", "always") == "2"
    registry.push(with_version(tmp_path / "3", "3"), "moving:latest")
    assert version(force_build=True) == "3"


def test_a_mirror_stands_for_docker_hub_and_its_not_found_is_final(puller, registry, layered):
    registry.push(layered.source, "library/mirrored:latest")
    daemon = puller.serve("--registry-mirror", f"http://{registry.host}")
    assert output(daemon, from_registry("docker.io/mirrored"), "cat changed") == "new"
    refusal = build_error(daemon, from_registry("python:3.11-slim"))
    assert "not found in the registry" in refusal and "stand-in" not in daemon.log()


def test_https_needs_a_trusted_certificate_and_a_redirect_carries_no_token(
    puller, registry, layered, tmp_path
):
    """As Docker Hub does it: a token, then blobs from another host."""
    registry.push(layered.source, "library/secure:latest")
    tls = self_signed(tmp_path / "registry.pem", ["IP:127.0.0.1"])
    logins_at_storage = []

    def store(request):
        logins_at_storage.append(request.headers["Authorization"])
        request.pass_to(registry)

    def redirect_blobs(request):
        if request.path.startswith("/token?"):
            request.reply(200, b'{"token": "ticket"}')
        elif request.headers["Authorization"] != "Bearer ticket":
            challenge = f'Bearer realm="https://{request.server.host}/token",service="test"'
            request.reply(401, headers={"WWW-Authenticate": challenge})
        elif "/blobs/" in request.path:
            request.reply(307, headers={"Location": f"https://{storage.host}{request.path}"})
        else:
            request.pass_to(registry)

    with front(store, tls) as storage, front(redirect_blobs, tls) as hub:
        arguments = ["secure", "--registry-mirror", f"https://{hub.host}"]
        assert "certificate" in pull_error(puller, *arguments)
        assert not hub.paths
        puller.cli("image", "pull", *arguments, env={"SSL_CERT_FILE": f"{tmp_path}/registry.pem"})
    assert set(logins_at_storage) == {None}
    assert output(puller.serve(), from_registry("secure"), "cat changed") == "new"


def test_plain_http_is_refused_for_a_mirror_off_loopback(puller):
    options = ["--registry-mirror", "http://mirror.invalid", "--offline"]
    assert "loopback only" in pull_error(puller, "busybox", *options)


def test_an_image_with_no_source_names_the_commands_that_supply_it(puller):
    refusal = build_error(puller.serve(), from_registry("ubuntu:24.04"))
    assert "does not answer" in refusal
    assert "sandlot image import ubuntu:24.04 FILE" in refusal
    assert "sandlot image tag OTHER ubuntu:24.04" in refusal


def test_manifests_past_the_limits_are_refused(puller):
    def blob(size: int = 1) -> dict:
        return {"digest": digest_of(b""), "size": size}

    documents = {
        "limit of 1000 layers": {"config": blob(), "layers": [blob()] * 1001},
        "limit of 16 MiB": {"config": blob((16 << 20) + 1), "layers": []},
    }
    index = documents["limit of 16 MiB"]
    by_digest = {}
    for _ in range(5):
        body = json.dumps(index).encode()
        by_digest[digest_of(body)] = body
        index = {"manifests": [{"digest": digest_of(body), "size": len(body)}]}
    documents["nest more than 4 deep"] = index

    for cause, document in documents.items():

        def answer(request, document=document):
            name = request.path.rsplit("/", 1)[1]
            request.reply(200, by_digest.get(name) or json.dumps(document).encode())

        with front(answer) as server:
            assert cause in pull_error(puller, f"{server.host}/image")

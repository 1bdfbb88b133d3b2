"""Unmodified programs from the package mirrors, against mocks and sidecars."""

import modal
import pytest

from support import sh, wait_until
from support.site import Site

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.filterwarnings("ignore::modal.exception.DeprecationError"),
]

URL = "https://api.example.com"
CLIENTS = {
    "curl": f"curl -fsS --http1.1 {URL}/file",
    "curl over HTTP/2": f"curl -fsS -o /dev/null -w %{{http_version}} {URL}/file | grep 2",
    "wget": f"wget -O- {URL}/file",
    "git": f"git ls-remote {URL}/repository",
    "apt": f"/usr/lib/apt/apt-helper download-file {URL}/file /tmp/file",
    "pip": f"pip download --no-cache-dir --index-url {URL}/simple none",
    "uv": f"uv pip install --system --index-url {URL}/simple none",
    "npm": f"node /opt/package/bin/npm-cli.js view --no-update-notifier --registry {URL} none",
    "requests": f"python -c 'import requests; requests.get(\"{URL}/file\")'",
    "httpx": f"python -c 'import httpx; httpx.get(\"{URL}/file\")'",
    "urllib": f"python -c 'import urllib.request as u; u.urlopen(\"{URL}/file\")'",
    "Node": f"node -e 'fetch(\"{URL}/file\")'",
}


@pytest.fixture(scope="module")
def mocked(python_host):
    """An offline daemon with a mock, and an image that has the programs."""
    daemon = python_host.serve("--fresh")
    image = (
        modal.Image.debian_slim()
        .run_commands(
            "apt-get update && apt-get install -y --no-install-recommends"
            " curl wget git nodejs redis-server",
            "curl -fsS https://registry.npmjs.org/npm/-/npm-10.8.2.tgz | tar xz -C /opt",
        )
        .pip_install("httpx", "openai", "requests", "uv")
    )
    image.build(daemon.app())
    daemon.stop()
    with (mock := Site()).on_loopback() as port:
        names = [f"--mock=api.{name}.com={port}" for name in ("example", "openai")]
        daemon = python_host.serve("--fresh", "--offline", *names)
        yield daemon, mock, image
        daemon.stop()


def test_common_clients_trust_a_mock(mocked):
    daemon, mock, image = mocked
    sb = daemon.create(image=image)
    for client, command in CLIENTS.items():
        mock.reset()
        ran = sh(sb, command, check=False)
        assert mock.seen, f"{client}: {ran}"
        assert ran.code == 0 or "/file" not in command, f"{client}: {ran}"


def test_the_openai_client_streams_from_a_mock_under_an_allowlist(mocked):
    daemon, mock, image = mocked
    mock.reset()
    source = """
import openai
for chunk in openai.OpenAI().chat.completions.create(model="m", messages=[], stream=True):
    print(chunk.choices[0].delta.content, flush=True)
"""
    options = {"outbound_domain_allowlist": ["api.openai.com"], "env": {"OPENAI_API_KEY": "key"}}
    process = daemon.create(image=image, **options).exec("python", "-c", source, bufsize=1)
    lines = iter(process.stdout)
    assert next(lines) == "one\n"
    mock.proceed.set()
    assert (list(lines), process.wait()) == (["two\n"], 0)
    assert ["authorization", "Bearer key"] in mock.seen[0]["headers"]


def test_a_redis_sidecar_is_reached_by_name_and_its_loopback_is_not(mocked):
    daemon, _, image = mocked
    sb, built = daemon.create(image=image), image.build(daemon.app())
    servers = "redis-server --port 6380 --bind 127.0.0.1 & exec redis-server --protected-mode no"
    redis = sb._experimental_sidecars.create("sh", "-c", servers, name="redis", image=built)

    def answer(container, options: str) -> str:
        return sh(container, f"redis-cli {options}", check=False).out.strip()

    wait_until(lambda: answer(sb, "-h redis set key value") == "OK", "Redis")
    wait_until(lambda: answer(redis, "-p 6380 ping") == "PONG", "the private Redis")
    assert answer(redis, "get key") == "value"
    assert answer(sb, "-p 6380 ping") == answer(sb, "-h redis -p 6380 ping") == ""
    assert sh(sb, "hostname -I").out.split() == ["169.254.77.1"]

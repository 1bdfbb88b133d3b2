"""Web endpoints of each kind, through a real HTTP client."""

import asyncio
import hashlib
import http.client
import json
import random
import re
import subprocess
import sys
import time

import aiohttp
import modal
import pytest

from support import SDK_VERSION, covers, sdk, unique, wait_until
from support.functions import fetch, running, trusting

pytestmark = sdk(since="1.4.3")

# For a reload, `modal serve` spawns a Python and hands it an Event, which it drops after 5 s.
# A child that is still importing by then finds the Event's semaphores gone, and dies.
MODAL_THAT_KEEPS_EVENTS = """
import runpy
from multiprocessing.context import SpawnContext

kept, new_event = [], SpawnContext.Event
SpawnContext.Event = lambda context: kept.append(new_event(context)) or kept[-1]
runpy.run_module("modal", run_name="__main__", alter_sys=True)
"""


@pytest.fixture(scope="module")
def running_app(shared_python_daemon):
    with running(shared_python_daemon, "sample_web") as module:
        yield module


@pytest.fixture
def app(running_app, python_daemon):
    return running_app


@pytest.fixture
def asgi(app, python_daemon):
    def request(path, *arguments, **options):
        return fetch(python_daemon, app.asgi.get_web_url() + path, *arguments, **options)

    return request


@covers("asgi_app", "Function.get_web_url", evidence="sdk docs")
def test_a_request_starts_a_container_and_arrives_whole(asgi):
    response = asgi("/a%20b/%C3%A9?x=1&x=%2F", "PUT", body=b"abc", headers={"X-Own": "yes"})
    seen = json.load(response)
    assert response.headers.get_all("set-cookie") == ["a=1", "b=2"]
    assert [seen[key] for key in ("method", "scheme", "path")] == ["PUT", "https", "/a b/é"]
    assert seen["query"] == "x=1&x=%2F" and ["x-own", "yes"] in seen["headers"]
    assert seen["sha256"] == hashlib.sha256(b"abc").hexdigest()
    head = asgi("/zeros/5", "HEAD")
    assert (head.headers["content-length"], head.read()) == ("5", b"")


@pytest.mark.slow
def test_large_bodies_pass_in_both_directions(asgi):
    pieces = [random.Random(1).randbytes(1 << 20)] * 40
    seen = json.load(asgi("/", "POST", body=iter(pieces)))
    assert seen["sha256"] == hashlib.sha256(b"".join(pieces)).hexdigest()
    # Over 40 MiB, the SDK uploads a blob.
    for size in (5 << 20, 45 << 20):
        assert asgi(f"/zeros/{size}").read() == bytes(size)


def test_a_response_streams_and_its_code_learns_when_the_client_leaves(asgi):
    with asgi("/endless") as response:
        assert response.readline() == b"first\n"
    wait_until(lambda: "http" in json.load(asgi("/"))["disconnects"])


def test_a_failure_is_a_500_or_a_broken_body_and_shows_nothing_of_the_code(asgi):
    for path, cause in [("/raise/early", b"raised"), ("/split", b"invalid header")]:
        response = asgi(path)
        body = response.read()
        assert response.status == 500 and cause in body and b"hunter2" not in body
    with pytest.raises(http.client.IncompleteRead):
        asgi("/raise/late").read()
    assert asgi("/", "POST", headers={"Content-Length": str(5 << 30)}).status == 413


def test_a_websocket_carries_text_bytes_and_close_codes(app, asgi, python_daemon):
    async def talk(url):
        connector = aiohttp.TCPConnector(ssl=trusting(python_daemon))
        async with aiohttp.ClientSession(url, connector=connector) as session:
            async with session.ws_connect("/", protocols=["one", "two"]) as socket:
                assert socket.protocol == "two"
                await socket.send_str("é")
                await socket.send_bytes(bytes(1 << 20))
                assert await socket.receive_str() == "é"
                assert await socket.receive_bytes() == bytes(1 << 20)
                await socket.send_str("bye")
                closing = await socket.receive()
                assert (closing.data, closing.extra) == (4001, "as asked")
            async with session.ws_connect("/") as socket:
                await socket.close(code=4002)
            with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
                await session.ws_connect("/closed")

    asyncio.run(talk(app.asgi.get_web_url()))
    wait_until(lambda: 4002 in json.load(asgi("/"))["disconnects"])


@pytest.mark.slow
def test_a_request_whose_container_dies_is_not_run_again(asgi):
    before = json.load(asgi("/"))["task"]
    response = asgi("/die")
    assert response.status == 500 and b"lost its container" in response.read()
    assert json.load(asgi("/"))["task"] != before


@pytest.mark.slow
@covers("wsgi_app", evidence="sdk docs")
def test_functions_and_sandboxes_reach_an_endpoint_if_their_rules_allow(app, python_daemon):
    url = app.wsgi.get_web_url()
    response = fetch(python_daemon, f"{url}/path", "POST", body=b" and body")
    assert (response.status, response.read()) == (201, b"/path and body")
    assert app.fetch_from_inside.remote() == b"/inside"

    source = f"import urllib.request as r; print(r.urlopen('{url}/sb').read())"
    for options, expected in [({}, "b'/sb'\n"), ({"block_network": True}, "")]:
        sb = python_daemon.create(
            "python", "-c", source, image=modal.Image.debian_slim(), **options
        )
        assert sb.stdout.read() == expected


@pytest.mark.slow
@covers("web_server", evidence="sdk docs")
def test_a_web_server_is_proxied(app, python_daemon):
    assert b"root:" in fetch(python_daemon, f"{app.server.get_web_url()}/passwd").read()
    assert fetch(python_daemon, f"{app.server.get_web_url()}/missing").status == 404


@pytest.mark.slow
def test_the_query_chooses_the_parameters_of_a_class(app, python_daemon):
    url = app.Greeter(name="a b", times=2).greet.get_web_url()
    base = url.partition("?")[0]
    # Older SDKs give every instance the URL of its class.
    assert url == f"{base}?name=a+b&times=2" or SDK_VERSION < (1, 7)
    assert fetch(python_daemon, f"{base}?times=2&name=a%20b").read() == b"a ba b"
    for query, cause in [("", b"?name=VALUE"), ("?name=a&times=many", b"parameter times")]:
        response = fetch(python_daemon, base + query)
        assert response.status == 400 and cause in response.read()


def test_proxy_auth_turns_away_a_request_before_any_container_starts(app, python_daemon):
    own = [python_daemon.variables[f"MODAL_TOKEN_{part}"] for part in ("ID", "SECRET")]
    for headers in [
        {},
        {"Modal-Key": own[0], "Modal-Secret": own[1]},
        {"Authorization": "Bearer ."},
    ]:
        assert fetch(python_daemon, app.private.get_web_url(), headers=headers).status == 401
    assert app.private.get_current_stats().num_total_runners == 0


@pytest.mark.slow
@sdk(since="1.7")
@covers("modal workspace proxy-tokens", evidence="sdk docs")
def test_a_proxy_token_opens_an_endpoint_until_it_is_deleted(app, python_daemon):
    made = json.loads(python_daemon.modal("workspace", "proxy-tokens", "create", "--json").out)
    pair = {name: made[name] for name in ("Modal-Key", "Modal-Secret")}
    bearer = {"Authorization": "Bearer " + ".".join(pair.values())}

    def request(headers):
        return fetch(python_daemon, app.private.get_web_url(), headers=headers)

    for headers in (pair, bearer):
        assert pair["Modal-Secret"] not in str(json.load(request(headers))["headers"])
    assert request(pair | {"Modal-Secret": "ws-wrong"}).status == 401
    tokens = modal.Workspace.from_context().proxy_tokens
    assert pair["Modal-Key"] in [token.token_id for token in tokens.list()]
    tokens.delete(pair["Modal-Key"])
    assert request(pair).status == 401


@pytest.mark.slow
@pytest.mark.timeout(600)
@covers("fastapi_endpoint", "modal serve", evidence="sdk docs")
def test_modal_serve_reloads_a_fastapi_endpoint_at_one_address(python_host):
    daemon = python_host.serve("--fresh")

    def write(word):
        source = f"""
            import modal
            image = modal.Image.debian_slim().pip_install("fastapi==0.169.1")
            app = modal.App({name!r}, image=image)

            @app.function()
            @modal.fastapi_endpoint(method="POST")
            def square(x: int):
                return {{"{word}": x * x}}
        """
        return daemon.host.write(f"{name}/served.py", source)

    name = unique()
    log = daemon.host.write(f"{name}.log", "")
    command = [sys.executable, "-c", MODAL_THAT_KEEPS_EVENTS, "serve", write("first")]
    with log.open("w") as out:
        serving = subprocess.Popen(command, env=daemon.env, stdout=out, stderr=out)
    try:
        wait_until(lambda: "Watching" in log.read_text(), "modal serve", timeout=500)
        url = re.search(r"https://127[\d.:]+", log.read_text())[0]
        assert json.load(fetch(daemon, f"{url}?x=3", "POST")) == {"first": 9}
        assert fetch(daemon, f"{url}?x=three", "POST").status == 422
        write("second")
        wait_until(lambda: time.sleep(1) or b"second" in fetch(daemon, f"{url}?x=3", "POST").read())
    finally:
        print(log.read_text())
        serving.send_signal(2)
        serving.wait(timeout=60)
    with pytest.raises(ConnectionRefusedError):
        fetch(daemon, url)
    daemon.stop()

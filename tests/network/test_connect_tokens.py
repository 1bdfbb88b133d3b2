"""The HTTPS proxy behind `create_connect_token`."""

import json
import ssl
import sys
from http.client import HTTPConnection, HTTPResponse
from urllib.parse import urlsplit

import pytest
from modal.exception import InvalidError, NotFoundError

from support import covers
from support.mocks import relay_to, wait_for_listener
from support.web import mirroring
from support.world import PUBLIC

NAME = "_modal_connect_token"
VERIFIED = "x-verified-user-data"

WEBSOCKET = """
    import asyncio, sys, aiohttp

    async def main():
        async with aiohttp.ClientSession() as session, session.ws_connect(sys.argv[1]) as socket:
            await socket.send_str("echo")
            print(await socket.receive_str())

    asyncio.run(main())
"""


@pytest.fixture
def server(daemon, world):
    """A sandbox with a web server on 8080, and the requests that reach that server."""
    listener = world.outside.listen(PUBLIC)
    with mirroring(listener) as seen:
        sb = daemon.create(*relay_to(*listener.getsockname()))
        wait_for_listener(sb, 8080)
        yield sb, seen


@pytest.fixture
def fetch(daemon, world):
    def fetch(url, target="/", headers=None, body=None) -> HTTPResponse:
        address = urlsplit(url)
        context = ssl.create_default_context(cafile=daemon.variables["SANDLOT_CA_FILE"])
        plain = world.host.connect(address.hostname, address.port)
        connection = HTTPConnection(address.netloc)
        connection.sock = context.wrap_socket(plain, server_hostname=address.hostname)
        method = "POST" if body else "GET"
        connection.request(method, target, body, {"Connection": "close"} | (headers or {}))
        return connection.getresponse()

    return fetch


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def verified(request) -> list[str]:
    return [text for name, text in request["headers"] if name.replace("_", "-") == VERIFIED]


@covers("Sandbox.create_connect_token", evidence="docs sdk")
def test_a_token_works_in_a_header_a_query_or_a_cookie(server, fetch):
    sb, seen = server
    grant = sb.create_connect_token(user_metadata={"user": "zoë"})

    assert json.load(fetch(grant.url, "/a", bearer(grant.token), "sent"))["body"] == "sent"
    by_query = fetch(grant.url, f"/b?x=1&{NAME}={grant.token}&y=%20")
    assert json.load(by_query)["target"] == "/b?x=1&y=%20"
    cookie = by_query.headers["Set-Cookie"].split(";")[0]
    by_cookie = json.load(fetch(grant.url, "/c", {"Cookie": f"theme=dark; {cookie}"}))
    assert ["cookie", "theme=dark"] in by_cookie["headers"]

    assert [json.loads(*verified(request)) for request in seen] == [{"user": "zoë"}] * 3
    assert grant.token not in json.dumps(seen)


@covers("Sandbox.create_connect_token", evidence="unknown")
def test_without_its_own_token_a_request_gets_401(daemon, server, fetch):
    sb, seen = server
    grant, foreign = sb.create_connect_token(), daemon.create().create_connect_token()
    for headers in ({}, bearer(""), bearer(grant.token[:-2]), bearer(foreign.token)):
        assert fetch(grant.url, headers=headers).status == 401
    assert fetch(grant.url, f"/?{NAME}={foreign.token}").status == 401
    assert seen == []
    assert fetch(grant.url, headers=bearer(grant.token)).status == 200


@covers("Sandbox.create_connect_token", evidence="docs")
def test_verified_data_cannot_be_forged(server, fetch):
    sb, _ = server
    forged = {"X-Verified-User-Data": "admin", "X_Verified_User_Data": "admin"}
    for metadata, expected in ((None, []), ("guest", ["guest"])):
        grant = sb.create_connect_token(user_metadata=metadata)
        request = json.load(fetch(grant.url, headers=bearer(grant.token) | forged))
        assert verified(request) == expected


def test_a_websocket_echoes(daemon, world, server):
    sb, seen = server
    grant = sb.create_connect_token(user_metadata="guest")
    url = f"{grant.url}/?{NAME}={grant.token}"
    script = daemon.host.write("websocket.py", WEBSOCKET)
    assert daemon.run(*world.host.wrap, sys.executable, script, url).out == "echo\n"
    assert [verified(request) for request in seen] == [["guest"]]


def test_a_token_leads_to_its_own_port(server, fetch):
    sb, seen = server
    grant = sb.create_connect_token(port=9090)
    reply = fetch(grant.url, headers=bearer(grant.token))
    assert (reply.status, seen) == (502, [])
    assert "port 9090" in reply.read().decode()


@covers("Sandbox.create_connect_token", evidence="docs")
def test_tokens_that_cannot_be_made(sb):
    sb.create_connect_token(user_metadata="x" * 511)
    for metadata in ("x" * 512, "a\r\nX-Admin: 1"):
        with pytest.raises(InvalidError, match="user_metadata must be under 512"):
            sb.create_connect_token(user_metadata=metadata)
    sb.terminate(wait=True)
    with pytest.raises(NotFoundError, match="shut down"):
        sb.create_connect_token()

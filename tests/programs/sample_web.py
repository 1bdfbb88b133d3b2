"""One web endpoint of each kind. Its containers import this file."""

import asyncio
import hashlib
import json
import os
import subprocess

import modal

app = modal.App("web")
disconnects = []


async def respond(send, body, status=200, headers=()):
    headers = [(b"content-length", b"%d" % len(body)), *headers]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def describe(scope, receive, send):
    digest, more = hashlib.sha256(), True
    while more:
        message = await receive()
        digest.update(message["body"])
        more = message["more_body"]
    seen = {name: scope[name] for name in ("method", "scheme", "path")}
    seen |= {"query": scope["query_string"].decode(), "sha256": digest.hexdigest()}
    seen |= {"headers": [[name.decode(), text.decode()] for name, text in scope["headers"]]}
    seen |= {"task": os.environ["MODAL_TASK_ID"], "disconnects": disconnects}
    cookies = [(b"set-cookie", b"a=1"), (b"set-cookie", b"b=2")]
    await respond(send, json.dumps(seen).encode(), headers=cookies)


async def echo(scope, receive, send):
    await receive()
    if scope["path"] == "/closed":
        return await send({"type": "websocket.close"})
    await send({"type": "websocket.accept", "subprotocol": [None, *scope["subprotocols"]][-1]})
    while (message := await receive())["type"] == "websocket.receive":
        if message["text"] == "bye":
            return await send({"type": "websocket.close", "code": 4001, "reason": "as asked"})
        await send(message | {"type": "websocket.send"})
    disconnects.append(message["code"])


async def route(scope, receive, send):
    if scope["type"] == "lifespan":
        return
    if scope["type"] == "websocket":
        return await echo(scope, receive, send)
    match scope["path"].split("/")[1:]:
        case ["zeros", size]:
            await respond(send, bytes(int(size)))
        case ["endless"]:
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": b"first\n", "more_body": True})
            while (await receive())["type"] != "http.disconnect":
                pass
            disconnects.append("http")
        case ["raise", when]:
            if when == "late":
                await send({"type": "http.response.start", "status": 200})
                await send({"type": "http.response.body", "body": b"half", "more_body": True})
                await asyncio.sleep(0.1)
            raise ValueError("hunter2")
        case ["split"]:
            await respond(send, b"", headers=[(b"x-a", b"1\r\nx-b: 2")])
        case ["die"]:
            os._exit(1)
        case _:
            await describe(scope, receive, send)


@app.function(max_containers=1)
@modal.concurrent(max_inputs=8)
@modal.asgi_app()
def asgi():
    return route


@app.function()
@modal.asgi_app(requires_proxy_auth=True)
def private():
    return route


@app.function()
@modal.wsgi_app()
def wsgi():
    def application(environ, start_response):
        start_response("201 Created", [("X-Task", os.environ["MODAL_TASK_ID"])])
        return [environ["PATH_INFO"].encode(), environ["wsgi.input"].read()]

    return application


@app.function()
@modal.web_server(8000, startup_timeout=60)
def server():
    subprocess.Popen(["python", "-m", "http.server", "8000", "--directory", "/etc"])


@app.cls()
class Greeter:
    name: str = modal.parameter()
    times: int = modal.parameter(default=1)

    @modal.wsgi_app()
    def greet(self):
        def application(environ, start_response):
            start_response("200 OK", [])
            return [self.name.encode() * self.times]

        return application


@app.function()
def fetch_from_inside():
    import urllib.request

    return urllib.request.urlopen(f"{wsgi.get_web_url()}/inside").read()

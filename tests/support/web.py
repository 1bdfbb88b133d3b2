"""Web servers for a `World`'s outside, which `relay_to` makes look like a sandbox's own."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator

import h2.config
import h2.connection
import h2.events
from aiohttp import web

from support.world import in_background


@contextlib.contextmanager
def mirroring(listener: socket.socket) -> Iterator[list[dict]]:
    """Answers with the request as JSON, and echoes on a WebSocket. Yields all requests seen."""
    seen: list[dict] = []

    async def answer(request: web.BaseRequest) -> web.StreamResponse:
        headers = [[name.lower(), text] for name, text in request.headers.items()]
        seen.append(note := {"target": request.raw_path, "headers": headers})
        websocket = web.WebSocketResponse()
        if not websocket.can_prepare(request):
            return web.json_response(note | {"body": await request.text()})
        await websocket.prepare(request)
        async for message in websocket:
            await websocket.send_str(message.data)
        return websocket

    async def start() -> web.ServerRunner:
        runner = web.ServerRunner(web.Server(answer), shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        return runner

    loop = asyncio.new_event_loop()
    thread = in_background(loop.run_forever)
    runner = asyncio.run_coroutine_threadsafe(start(), loop).result()
    try:
        yield seen
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def answer_http2(connection: socket.socket) -> None:
    """Speaks HTTP/2 with no TLS and no upgrade, as a server behind `h2_ports` does."""
    peer = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
    peer.initiate_connection()
    while data := connection.recv(1 << 16):
        for event in peer.receive_data(data):
            if isinstance(event, h2.events.RequestReceived):
                peer.send_headers(event.stream_id, [(":status", "200")])
                peer.send_data(event.stream_id, b"over h2", end_stream=True)
        connection.sendall(peer.data_to_send())

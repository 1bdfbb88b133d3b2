"""A web site to record or to use as a mock, and a way to ask it from inside a busybox sandbox."""

import contextlib
import gzip
import http.client
import json
import socket
import ssl
import threading
from collections import Counter
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

import h2.connection
import h2.events

from support.certificates import self_signed
from support.mocks import dial
from support.processes import sh
from support.world import World, serving

SITE_NAME, SITE_ADDRESS = "site.test", "203.0.113.20"
AUTHORITY = "/etc/modal/sandbox-egress-ca.crt"
ALPHABET = b"abcdefghijklmnopqrstuvwxyz"
_MEBIBYTE = bytes(range(256)) * 4096


class Site:
    """`seen` lists each request as a dict. `/events` holds its second event until `proceed`."""

    def __init__(self) -> None:
        self.seen: list[dict] = []
        self.counts: Counter[str] = Counter()
        self.proceed = threading.Event()

    def reset(self) -> None:
        self.seen.clear()
        self.counts.clear()
        self.proceed.clear()

    def answer(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _Handler(connection, ("", 0), self)

    @contextlib.contextmanager
    def on_loopback(self, listener: socket.socket | None = None) -> Iterator[int]:
        """Serves plain HTTP, and gives the port."""
        listener = listener or socket.create_server(("127.0.0.1", 0))
        with serving(listener, self.answer):
            yield listener.getsockname()[1]

    def publish(self, world: World) -> None:
        """Serves HTTP and HTTPS at `SITE_ADDRESS`. Clients trust it by `certificate`."""
        self.certificate = world.folder / "site.pem"
        tls = self_signed(self.certificate, [f"DNS:{SITE_NAME}", f"DNS:*.{SITE_NAME}"])

        def answer_tls(connection: socket.socket) -> None:
            with tls.wrap_socket(connection, server_side=True) as secure:
                self.answer(secure)

        world.outside.run(f"ip address add {SITE_ADDRESS}/32 dev lo")
        for port, handle in ((80, self.answer), (443, answer_tls)):
            world.enter_context(serving(world.outside.listen(SITE_ADDRESS, port), handle))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_) -> None:
        pass

    def do_GET(self) -> None:
        site, url = self.server, urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        headers = [[name.lower(), text] for name, text in self.headers.items()]
        site.seen.append(request := {"target": self.path, "headers": headers, "body": body})
        site.counts[url.path] += 1
        match url.path:
            case "/count":
                self._reply(f"{site.counts[url.path]} {len(body)}".encode())
            case "/mirror":
                self._reply(json.dumps(request).encode())
            case "/login":
                self._reply(b"in", {"Set-Cookie": "id=issued-cookie; Path=/"})
            case "/moved":
                self._reply(b"", {"Location": f"/count?{url.query}"}, 302)
            case "/kind":
                self._reply(
                    self.headers["Accept"].encode(), {"Content-Type": self.headers["Accept"]}
                )
            case "/file" if self.headers["If-None-Match"] == '"v1"':
                self._reply(b"", {"ETag": '"v1"'}, 304)
            case "/file" if self.headers["Range"] == "bytes=0-2":
                self._reply(ALPHABET[:3], {"Content-Range": "bytes 0-2/26"}, 206)
            case "/file" if "gzip" in self.headers.get("Accept-Encoding", ""):
                self._reply(gzip.compress(ALPHABET), {"Content-Encoding": "gzip"})
            case "/file":
                self._reply(ALPHABET, {"ETag": '"v1"'})
            case "/large":
                self._begin({"Content-Length": int(query["mib"]) << 20})
                for _ in range(int(query["mib"])):
                    self.wfile.write(_MEBIBYTE)
            case "/unframed" | "/cut":
                self._begin({"Content-Length": 99} if url.path == "/cut" else {})
                self.wfile.write(ALPHABET)
                self.close_connection = True
            case "/events" | "/v1/chat/completions":
                self._events()
            case _:
                self._reply(b"", status=404)

    do_POST = do_GET

    def _events(self) -> None:
        self._begin({"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        words = [json.dumps({"choices": [{"delta": {"content": word}}]}) for word in ("one", "two")]
        for data in (*words, "[DONE]"):
            event = f"data: {data}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))
            assert self.server.proceed.wait(120)
        self.wfile.write(b"0\r\n\r\n")

    def _reply(self, body: bytes, headers: dict | None = None, status: int = 200) -> None:
        self._begin({"Content-Length": len(body)} | (headers or {}), status)
        self.wfile.write(body)

    def _begin(self, headers: dict, status: int = 200) -> None:
        self.send_response(status)
        for name, text in headers.items():
            self.send_header(name, text)
        self.end_headers()


class Reply(NamedTuple):
    status: int
    text: str
    headers: http.client.HTTPMessage


@contextlib.contextmanager
def connected(sandbox, url: str, context: ssl.SSLContext | None = None):
    """A client whose connection `nc` makes in the sandbox. By default it trusts only sandlot."""
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    with dial(sandbox, parts.hostname, port) as connection, contextlib.ExitStack() as cleanup:
        if parts.scheme == "https":
            context = context or trust_of(sandbox)
            secure = context.wrap_socket(connection, server_hostname=parts.hostname)
            connection = cleanup.enter_context(secure)
        client = http.client.HTTPConnection(parts.hostname, parts.port)
        client.sock = connection
        yield cleanup.enter_context(contextlib.closing(client))


def trust_of(sandbox) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=sh(sandbox, f"cat {AUTHORITY}").out)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    return context


def ask(client, target: str, body: str | None = None, **headers: str) -> Reply:
    named = {name.replace("_", "-"): text for name, text in headers.items()}
    client.request("GET" if body is None else "POST", target, body, named)
    response = client.getresponse()
    return Reply(response.status, response.read().decode(errors="replace"), response.headers)


def fetch(sandbox, url: str, body: str | None = None, *, context=None, **headers: str) -> Reply:
    with connected(sandbox, url, context) as client:
        return ask(client, "/" + url.split("/", 3)[3], body, **headers)


def over_http2(sandbox, url: str, *headers: tuple[str, str]) -> Iterator[bytes]:
    """The pieces of a response's body, as they arrive."""
    parts, peer, context = urlsplit(url), h2.connection.H2Connection(), trust_of(sandbox)
    context.set_alpn_protocols(["h2"])
    head = {":method": "GET", ":scheme": "https", ":authority": parts.netloc, ":path": parts.path}
    with connected(sandbox, url, context) as client:
        assert client.sock.selected_alpn_protocol() == "h2"
        peer.initiate_connection()
        peer.send_headers(1, [*head.items(), *headers], end_stream=True)
        while peer.open_outbound_streams:
            client.sock.sendall(peer.data_to_send())
            data = client.sock.recv(1 << 16)
            assert data, "the connection ended first"
            for event in peer.receive_data(data):
                if isinstance(event, h2.events.DataReceived) and event.data:
                    yield event.data

"""The servers of a `World`, and a way to talk to them from inside a sandbox."""

import contextlib
import socket
import ssl
import struct
from collections import defaultdict
from collections.abc import Iterator

from support.certificates import self_signed
from support.processes import sh, wait_until
from support.world import (
    CARRIER_NAT,
    HOST_ADDRESS,
    LINK_LOCAL,
    NAMESERVER,
    OTHER_PUBLIC,
    PRIVATE,
    PUBLIC,
    Namespace,
    World,
    in_background,
    serving,
)

GREETER_PORT = 7
# On the host's loopback. The tests' daemons are given --allow-host for the first.
OPEN_HOST_PORT, CLOSED_HOST_PORT = 5432, 5433
NAMES = {
    "allowed.test": PUBLIC,
    "deep.sub.allowed.test": PUBLIC,
    "other.test": OTHER_PUBLIC,
    "inside.allowed.test": LINK_LOCAL,
    "loopback.allowed.test": "127.0.0.1",
}
REFUSED = "Connection refused"
_TYPE_A, _NXDOMAIN = 1, 3


class Mocks:
    """At each address: a greeter on port 7, HTTP on 80 and HTTPS on 443. Each tells its address.

    `seen` lists every connection as (address, port), and `asked` every name looked up.
    """

    def __init__(self, world: World):
        self.world = world
        self.seen: list[tuple[str, int]] = []
        self.asked: list[str] = []
        self.answers: dict[str, list[str]] = {}
        self.reset()

        self.certificate = world.folder / "mock.pem"
        names = [f"IP:{PUBLIC}", *(f"DNS:{name}" for name in [*NAMES, "*.allowed.test"])]
        self._tls = self_signed(self.certificate, names)

        for address in (PUBLIC, OTHER_PUBLIC, PRIVATE, CARRIER_NAT, LINK_LOCAL):
            for port, handle in ((GREETER_PORT, _greet), (80, _answer_http), (443, self._https)):
                self._serve(world.outside, address, port, handle)
        self._serve(world.host, HOST_ADDRESS, GREETER_PORT, _greet)
        for port in (OPEN_HOST_PORT, CLOSED_HOST_PORT):
            self._serve(world.host, "127.0.0.1", port, _greet)
        resolver = world.enter_context(world.outside.new_socket(socket.SOCK_DGRAM))
        resolver.bind((NAMESERVER, 53))
        in_background(self._resolve_all, resolver)
        world.callback(_stop_receiving, resolver)

    def reset(self) -> None:
        """A name gives each of its `answers` in turn, and then stays at the last."""
        self.seen.clear()
        self.asked.clear()
        self.answers = defaultdict(list, {name: [address] for name, address in NAMES.items()})

    def _serve(self, namespace: Namespace, address: str, port: int, handle) -> None:
        def note_and_handle(connection: socket.socket) -> None:
            self.seen.append((address, port))
            handle(connection)

        self.world.enter_context(serving(namespace.listen(address, port), note_and_handle))

    def _https(self, connection: socket.socket) -> None:
        with self._tls.wrap_socket(connection, server_side=True) as secure:
            _answer_http(secure)

    def _resolve_all(self, resolver: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while (received := resolver.recvfrom(512))[0]:
                resolver.sendto(self._resolve(received[0]), received[1])

    def _resolve(self, query: bytes) -> bytes:
        labels, end = [], 12
        while length := query[end]:
            labels.append(query[end + 1 : end + 1 + length].decode())
            end += 1 + length
        name, kind = ".".join(labels).lower(), int.from_bytes(query[end + 1 : end + 3])
        self.asked.append(name)
        addresses, record = self.answers[name], b""
        if addresses and kind == _TYPE_A:
            address = addresses.pop(0) if len(addresses) > 1 else addresses[0]
            record = struct.pack(">HHHIH", 0xC00C, _TYPE_A, 1, 0, 4) + socket.inet_aton(address)
        flags = 0x8180 | (0 if addresses else _NXDOMAIN)
        header = query[:2] + struct.pack(">5H", flags, 1, bool(record), 0, 0)
        return header + query[12 : end + 5] + record

    def fetch_https(self, sandbox, address: str, name: str) -> str | None:
        """Dials `address` and asks for `name` in the handshake. None if the handshake is cut."""
        context = ssl.create_default_context(cafile=self.certificate)
        with (
            dial(sandbox, address, 443) as plain,
            contextlib.suppress(ssl.SSLEOFError, ssl.SSLZeroReturnError, ConnectionError),
            context.wrap_socket(plain, server_hostname=name) as secure,
        ):
            secure.sendall(b"GET / HTTP/1.0\r\n\r\n")
            return secure.recv(4096).decode().partition("\r\n\r\n")[2]
        return None


def _stop_receiving(datagrams: socket.socket) -> None:
    # It reports that the socket is not connected, and wakes the receiver all the same.
    with contextlib.suppress(OSError):
        datagrams.shutdown(socket.SHUT_RD)


def _greet(connection: socket.socket) -> None:
    """Speaks first, echoes, and has a last word once the client has finished sending."""
    connection.sendall(f"{connection.getsockname()[0]}\n".encode())
    while data := connection.recv(1 << 16):
        connection.sendall(data)
    connection.sendall(b"bye\n")


def _answer_http(connection: socket.socket) -> None:
    with connection.makefile("rb") as request:
        while request.readline().strip():
            pass
    body = connection.getsockname()[0]
    connection.sendall(f"HTTP/1.0 200 OK\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())


def greeting(sandbox, host: str, port: int = GREETER_PORT) -> str:
    """The address of the greeter that answers, or else why there was no connection."""
    result = sh(sandbox, f"nc {host} {port} </dev/null", check=False)
    if "bad address" in result.err:
        return "unknown name"
    return (result.out.split("\n")[0] or result.err.rpartition(": ")[2]).strip()


@contextlib.contextmanager
def dial(sandbox, host: str, port: int = GREETER_PORT) -> Iterator[socket.socket]:
    """A socket whose bytes travel over a connection that `nc` makes in the sandbox."""
    process = sandbox.exec("nc", host, str(port), text=False)
    near, far = socket.socketpair()

    def send() -> None:
        with contextlib.suppress(Exception):  # `nc` may have ended.
            with contextlib.suppress(ConnectionResetError):  # The test left bytes unread.
                while data := far.recv(1 << 16):
                    process.stdin.write(data)
                    process.stdin.drain()
            process.stdin.write_eof()
            process.stdin.drain()

    def receive() -> None:
        with contextlib.suppress(OSError):
            for data in process.stdout:
                far.sendall(data)
            far.shutdown(socket.SHUT_WR)

    near.settimeout(120)
    with far:
        threads = [in_background(send), in_background(receive)]
        with near:
            yield near
        for thread in threads:
            thread.join(60)


def wait_for_listener(sandbox, port: int) -> None:
    wait_until(lambda: f":{port} " in sh(sandbox, "netstat -ltn").out, f"a listener on {port}")


def relay_to(address: str, port: int, inside: int = 8080) -> list[str]:
    """A sandbox's command that lets a mock stand in for a server of its own on port `inside`."""
    return ["nc", "-ll", "-p", str(inside), "-e", "nc", address, str(port)]

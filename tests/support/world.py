"""A small internet with no way out: two network namespaces, joined by one cable.

The daemon runs on the `host`. The `outside` owns the addresses at which mocks listen.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from support.daemon import Daemon
from support.host import Host

HOST_ADDRESS = "192.0.2.1"
NAMESERVER = "192.0.2.2"
PUBLIC, OTHER_PUBLIC = "203.0.113.10", "198.51.100.10"
PRIVATE, CARRIER_NAT, LINK_LOCAL = "10.9.0.10", "100.64.9.10", "169.254.10.10"

# Keeps a namespace alive, and hands out sockets in it until its parent has gone.
_HOLDER = """
import socket
parent = socket.socket(fileno=0)
while kind := parent.recv(1):
    with socket.socket(type=kind[0]) as made:
        socket.send_fds(parent, [b"."], [made.fileno()])
"""
_IS_ROOT = os.geteuid() == 0


class Namespace:
    """`wrap` goes before a command that is to run in it."""

    def __init__(self, cleanup: ExitStack, beside: "Namespace | None" = None):
        own_user = [] if _IS_ROOT or beside else ["--map-root-user"]
        command = [*(beside.privileged if beside else []), "unshare", *own_user, "--net", "--mount"]
        self._channel, theirs = socket.socketpair()
        with theirs:
            holder = subprocess.Popen([*command, sys.executable, "-Sc", _HOLDER], stdin=theirs)
        cleanup.callback(holder.wait)
        cleanup.callback(self._channel.close)
        self._turn = threading.Lock()
        self.pid = holder.pid
        self.new_socket().close()  # Waits until the namespaces exist.
        self.privileged = ["nsenter", f"--target={self.pid}", "--net", "--mount"]
        self.wrap = self.privileged
        if not _IS_ROOT:
            self.privileged += ["--user", "--preserve-credentials"]
            oneself = ["unshare", f"--map-user={os.geteuid()}", f"--map-group={os.getegid()}"]
            self.wrap = [*self.privileged, *oneself]
        self.run("ip link set lo up")

    def run(self, script: str) -> None:
        env = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
        subprocess.run([*self.privileged, "sh", "-ec", script], env=env, check=True)

    def new_socket(self, kind: int = socket.SOCK_STREAM) -> socket.socket:
        with self._turn:
            self._channel.sendall(bytes([kind]))
            _, descriptors, _, _ = socket.recv_fds(self._channel, 1, 1)
        assert descriptors, "the network namespace could not be made"
        os.set_inheritable(descriptors[0], False)
        return socket.socket(fileno=descriptors[0])

    def listen(self, address: str, port: int = 0) -> socket.socket:
        listener = self.new_socket()
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((address, port))
        listener.listen(4096)
        return listener

    def connect(self, address: str, port: int) -> socket.socket:
        with ExitStack() as on_failure:
            connection = on_failure.enter_context(self.new_socket())
            connection.settimeout(60)
            connection.connect((address, port))
            on_failure.pop_all()
        return connection


class World(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.outside = Namespace(self)
        self.host = Namespace(self, beside=self.outside)
        addresses = [PUBLIC, OTHER_PUBLIC, PRIVATE, CARRIER_NAT, LINK_LOCAL]
        self.outside.run(f"""
            ip link add cable mtu 65520 type veth peer name cable mtu 65520 netns {self.host.pid}
            ip address add {NAMESERVER}/24 dev cable
            ip link set cable up
            for address in {" ".join(addresses)}; do ip address add $address/32 dev lo; done
        """)
        self.host.run(f"""
            ip address add {HOST_ADDRESS}/24 dev cable
            ip link set cable up
            ip route add default via {NAMESERVER}
        """)
        self.replace_file("/etc/resolv.conf", f"nameserver {NAMESERVER}\n")
        # An ordinary user's subordinate ids do not exist in the user namespace that this took.
        if not _IS_ROOT and Path("/etc/subuid").exists():
            self.replace_file("/etc/subuid", "")

    def replace_file(self, path: str, text: str) -> None:
        """Changes a file as the host's programs see it."""
        copy = self.folder / Path(path).name
        copy.write_text(text)
        self.host.run(f"mount --bind '{copy}' '{path}'")

    def new_host(self, identity: str | None = None) -> Host:
        # The real machine's proxies and roots have no meaning here.
        host = Host(identity, wrap=self.host.wrap)
        foreign = ("_PROXY", "_CA_BUNDLE", "_CA_CERTS", "SSL_CERT_FILE", "SSL_CERT_DIR")
        host.env = {
            key: text for key, text in host.env.items() if not key.upper().endswith(foreign)
        }
        return host

    def serve(self, host: Host, *options: object, door: socket.socket | None = None) -> Daemon:
        """A daemon on the world's host. This process reaches it through `door`, on that port."""
        door = door or socket.create_server(("127.0.0.1", 0))
        address = door.getsockname()
        self.enter_context(serving(door, lambda near: join(near, self.host.connect(*address))))
        return host.serve(*options, port=address[1])


@contextlib.contextmanager
def serving(listener: socket.socket, handle: Callable[[socket.socket], object]):
    """Handles each connection in a thread of its own, and then closes it."""

    def handle_and_close(connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            handle(connection)

    def accept_all() -> None:
        with contextlib.suppress(OSError):
            while True:
                in_background(handle_and_close, listener.accept()[0])

    acceptor = in_background(accept_all)
    with listener:
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            acceptor.join()


def join(left: socket.socket, right: socket.socket) -> None:
    def pump(source: socket.socket, sink: socket.socket) -> None:
        source.settimeout(None)
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    with right:
        back = in_background(pump, right, left)
        pump(left, right)
        back.join()


def in_background(work: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread

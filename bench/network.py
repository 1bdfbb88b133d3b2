"""How fast bytes cross a sandbox's network, beside slirp4netns between the same two ends."""

import json
import os
import socket
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

from frame import Bench, Line, in_turn, milliseconds
from support import sh, wait_until
from support.mocks import wait_for_listener
from support.site import SITE_ADDRESS, Site
from support.world import PUBLIC, Namespace, World, serving

PORT = 5001
SLIRP = "slirp4netns"


def throughput(bench: Bench) -> Iterator[Line]:
    """One TCP stream. `dd` works the socket itself, in blocks of 1 MiB, at the inner end."""
    mebibytes, cleanup = bench.size(2048, quick=32), bench.cleanup
    world = cleanup.enter_context(World())
    host = cleanup.enter_context(world.new_host())
    # `nc -e` keeps its listener, and hands each connection to a new `dd`.
    writer = ["dd", "if=/dev/zero", "bs=1M", f"count={mebibytes}", "status=none"]
    server = ["nc", "-ll", "-p", str(PORT), "-e", *writer]

    limits = {"memory": (128, 256), "cpu": (1, 2)}
    sandbox = world.serve(host).create(*server, unencrypted_ports=[PORT], **limits)
    wait_for_listener(sandbox, PORT)
    tunnel = sandbox.tunnels()[PORT].tcp_socket
    peer = _behind_slirp(world, host.folder / "slirp.sock", cleanup)
    peer_server = cleanup.enter_context(subprocess.Popen([*peer.wrap, "busybox", *server]))
    cleanup.callback(peer_server.terminate)
    listening = [*peer.wrap, "busybox", "netstat", "-ltn"]
    wait_until(lambda: f":{PORT} " in subprocess.check_output(listening, text=True))

    def rate(connection: socket.socket) -> float:
        with connection:
            return mebibytes * 2**20 * 8 / 1e6 / milliseconds(lambda: _drain(connection, mebibytes))

    rates: list[float] = []
    sink = world.outside.listen(PUBLIC, PORT)
    cleanup.enter_context(serving(sink, lambda connection: rates.append(rate(connection))))
    sender = ["nc", PUBLIC, str(PORT), "-e", *writer]

    def egress(send: Callable[[], object]) -> float:
        send()
        wait_until(lambda: rates, "the last byte")
        return rates.pop()

    runs = bench.size(5, quick=1)
    outward = {
        "sandlot": lambda: egress(lambda: sh(sandbox, " ".join(sender))),
        SLIRP: lambda: egress(lambda: subprocess.check_call([*peer.wrap, "busybox", *sender])),
    }
    ours, theirs = in_turn(runs, outward, unit="Gbit/s")
    yield Line("Egress, one stream", ours, theirs, at_least=1.5)
    forwarded = {
        "sandlot": lambda: rate(world.host.connect(*tunnel)),
        SLIRP: lambda: rate(world.host.connect("127.0.0.1", PORT)),
    }
    ours, theirs = in_turn(runs, forwarded, unit="Gbit/s")
    yield Line("A raw tunnel, one stream", ours, theirs, at_least=1.5)


def replay(bench: Bench) -> Iterator[Line]:
    """The live site is one veth away, so no real network is quicker."""
    files, mebibytes = bench.size(200, quick=10), bench.size(64, quick=4)
    world = bench.cleanup.enter_context(World())
    host = bench.cleanup.enter_context(world.new_host())
    Site().publish(world)
    urls = [f"http://{SITE_ADDRESS}/file?{number}" for number in range(files)]
    download = f"wget -qO /dev/null {' '.join(urls)} http://{SITE_ADDRESS}/large?mib={mebibytes}"

    def timer(*options: object) -> Callable[[], float]:
        daemon = world.serve(host, *options)
        sandbox = daemon.create()
        return lambda: milliseconds(lambda: sh(sandbox, download))

    recording = timer("--record", host.folder / "recording")
    recording()
    rivals = {"replayed": timer("--replay", host.folder / "recording"), "live": timer()}
    # A mock makes the daemon ready to decrypt, which other traffic must not pay for.
    rivals["with --mock"] = timer("--mock", "api.example.com=1")
    replayed, live, beside_mock = in_turn(bench.size(7, quick=1), rivals)
    work = f"{files} small downloads and one of {mebibytes} MiB"
    yield Line(f"{work}, replayed", replayed, live, at_most=1)
    yield Line(f"{work}, beside a mock of another host", beside_mock, live, at_most=1.1)


def _drain(connection: socket.socket, mebibytes: int) -> None:
    connection.settimeout(None)
    buffer = bytearray(1 << 20)
    assert sum(iter(lambda: connection.recv_into(buffer), 0)) == mebibytes << 20


def _behind_slirp(world: World, control: Path, cleanup: ExitStack) -> Namespace:
    """A namespace that slirp4netns serves, at its largest MTU, with `PORT` forwarded into it."""
    inside = Namespace(cleanup)
    options = ["--configure", "--mtu=65520", f"--api-socket={control}", str(inside.pid), "tap0"]
    with open(os.devnull, "wb") as quiet:
        process = subprocess.Popen([*world.host.wrap, SLIRP, *options], stdout=quiet, stderr=quiet)
    cleanup.enter_context(process)
    cleanup.callback(process.terminate)
    with socket.socket(socket.AF_UNIX) as api:
        wait_until(lambda: api.connect_ex(str(control)) == 0, f"{SLIRP} to start")
        forward = {"proto": "tcp", "host_addr": "127.0.0.1", "host_port": PORT, "guest_port": PORT}
        api.sendall(json.dumps({"execute": "add_hostfwd", "arguments": forward}).encode())
        api.shutdown(socket.SHUT_WR)
        assert "return" in json.loads(api.recv(4096))
    return inside

"""Clients that vanish, never read or send nonsense: on the host, and in a function's container."""

import contextlib
import random
import socket
from contextlib import closing

import modal
import pytest
from grpclib import Status
from modal_proto import api_pb2 as api

from support import BUSYBOX, Host, sh, unique, usage, wait_until
from support.thin import CLIENT, PREFACE, RpcError, ThinGrpc, framed

MEBIBYTE = 1 << 20
OUTPUT_MIB = 256


@pytest.fixture(scope="module", params=["host", pytest.param("container", marks=pytest.mark.slow)])
def place(request):
    """A daemon of this file's own, and a way to connect to it from that place."""
    if request.param == "host":
        with Host() as host:
            daemon = host.serve()
            yield daemon, lambda: socket.create_connection(("127.0.0.1", daemon.port))
        return

    def lend_connections(port: int) -> None:
        """Joins each connection that the test takes to one with the container's own API port."""
        import os
        import socket
        import struct
        import threading

        def pump(source, sink):
            try:
                while data := source.recv(1 << 16):
                    sink.sendall(data)
                sink.shutdown(socket.SHUT_WR)
            except OSError:
                # Wakes the other pump. The last reference to go then sends a reset.
                for each in (source, sink):
                    each.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    with contextlib.suppress(OSError):
                        each.shutdown(socket.SHUT_RD)

        api_port = int(os.environ["MODAL_SERVER_URL"].rsplit(":", 1)[1])
        while (test := socket.create_connection(("host.sandlot.internal", port))).recv(1):
            api = socket.create_connection(("127.0.0.1", api_port))
            for ends in ((test, api), (api, test)):
                threading.Thread(target=pump, args=ends, daemon=True).start()
            del api, ends

    def connect() -> socket.socket:
        connection, _ = listener.accept()
        connection.sendall(b".")
        return connection

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(300)
        port = listener.getsockname()[1]
        daemon = request.getfixturevalue("python_host").serve("--fresh", "--allow-host", port)
        app = modal.App(unique())
        function = app.function(serialized=True, timeout=3600)(lend_connections)
        with app.run():
            function.spawn(port)
            connect().close()
            yield daemon, connect
        daemon.stop()


@pytest.fixture
def daemon(place):
    daemon = place[0].use()
    neighbour = daemon.create(timeout=3600)
    # Tests count the daemon's descriptors, and a sandbox gets its own only as it starts.
    sh(neighbour, "true")
    yield daemon
    assert sh(neighbour, "echo still here").out == "still here\n"
    daemon.end_test()


@pytest.fixture
def connect(place):
    return place[1]


def flooded(daemon, connect) -> tuple[ThinGrpc, str, str]:
    """A client, with the ids of a sandbox that it made and of an exec with plenty of output."""
    client, app = ThinGrpc(daemon, connect()), daemon.app()
    definition = api.Sandbox(image_id=modal.Image.from_registry(BUSYBOX).build(app).object_id)
    request = api.SandboxCreateRequest(app_id=app.app_id, definition=definition)
    reply = api.SandboxCreateResponse.FromString(client.call(CLIENT + "SandboxCreate", request))
    task_id, exec_id = client.enter(reply.sandbox_id), unique()
    client.start_exec(task_id, exec_id, "dd", "if=/dev/zero", "bs=1M", f"count={OUTPUT_MIB}")
    return client, task_id, exec_id


def test_a_client_that_vanishes_in_mid_stream_loses_no_output_and_leaves_nothing(daemon, connect):
    first, task_id, exec_id = flooded(daemon, connect)
    with closing(first):
        assert sum(map(len, first.receive(first.ask_for_stdout(task_id, exec_id)))) > 0
        held = usage.descriptors(daemon.pid)
        for _ in range(20):
            client = ThinGrpc(daemon, connect())
            client.metadata = first.metadata
            assert next(client.receive(client.ask_for_stdout(task_id, exec_id)))
            client.send(CLIENT + "AppGetOrCreate", framed(b"x" * 100)[:50], end=False)
            client.vanish()
        wait_until(lambda: usage.descriptors(daemon.pid) <= held, "the connections to close")
        pieces = first.receive(first.ask_for_stdout(task_id, exec_id))
        assert sum(map(len, pieces)) > OUTPUT_MIB * MEBIBYTE


def test_a_client_that_never_reads_costs_little_memory_and_holds_up_no_other(daemon, connect):
    before = usage.reset_peak_memory(daemon.pid)
    deaf, task_id, exec_id = flooded(daemon, connect)
    with closing(deaf), closing(ThinGrpc(daemon, connect())) as reader:
        for _ in range(10):
            deaf.ask_for_stdout(task_id, exec_id)
        reader.metadata = deaf.metadata
        pieces = reader.receive(reader.ask_for_stdout(task_id, exec_id))
        assert sum(map(len, pieces)) > OUTPUT_MIB * MEBIBYTE
        assert usage.status(daemon.pid, "VmHWM") - before < 64 * 1024


def test_an_oversized_request_is_refused_before_its_body_is_sent(daemon, connect):
    with closing(ThinGrpc(daemon, connect())) as client:
        stream = client.send(CLIENT + "AppGetOrCreate", b"\0" + (1 << 31).to_bytes(4), end=False)
        with pytest.raises(RpcError, match="too large") as refusal:
            list(client.receive(stream))
        assert Status(refusal.value.code) in (Status.OUT_OF_RANGE, Status.RESOURCE_EXHAUSTED)
        client.call(CLIENT + "ClientHello", b"")


@pytest.mark.parametrize(
    "body",
    [framed(b"\xff" * 20), framed(b"\x0a\x02\xc3\x28"), framed(b"x" * 9)[:7], b"\x07\0\0\0\0", b""],
    ids=["no-protobuf", "no-utf-8", "cut-short", "bad-flag", "no-message"],
)
def test_a_malformed_request_gets_an_error_and_the_connection_goes_on(daemon, connect, body):
    with closing(ThinGrpc(daemon, connect())) as client:
        with pytest.raises(RpcError) as refusal:
            list(client.receive(client.send(CLIENT + "AppGetOrCreate", body)))
        assert refusal.value.message
        client.call(CLIENT + "ClientHello", b"")


def test_noise_in_any_protocol_ends_only_its_own_connection(daemon, connect):
    noise, held = random.Random(1), usage.descriptors(daemon.pid)
    http = b"POST /sandbox/exec HTTP/1.1\r\n"
    openings = [b"", b"\x16\x03\x01", PREFACE, http, http + b"X: " + b"y" * MEBIBYTE]
    for opening in openings * 10:
        with connect() as connection, contextlib.suppress(ConnectionError):
            connection.settimeout(60)
            connection.sendall(opening + noise.randbytes(noise.randrange(2000)))
            with contextlib.suppress(OSError):  # The daemon may have hung up already.
                connection.shutdown(socket.SHUT_WR)
            while connection.recv(1 << 16):
                pass
    wait_until(lambda: usage.descriptors(daemon.pid) <= held, "the connections to close")


def test_silent_connections_hold_up_no_other(daemon, connect):
    with contextlib.ExitStack() as silent:
        for number in range(60):
            silent.enter_context(connect()).sendall(PREFACE[: number % len(PREFACE)])
        with closing(ThinGrpc(daemon, socket.create_connection(("127.0.0.1", daemon.port)))) as new:
            assert new.call(CLIENT + "AuthTokenGet", b"")

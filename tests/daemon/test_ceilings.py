"""Bounds that ordinary use never meets: on a container's devices, on streams and on connections."""

import struct
from contextlib import closing

import hpack
import pytest
from grpclib import GRPCError
from modal_proto import api_pb2

from support import sh
from support.gateway import Gateway, error_of
from support.thin import CLIENT, END_HEADERS, HEADERS, RST_STREAM, ThinGrpc, frame
from support.wire import control

REFUSED_STREAM = 7


def test_dev_holds_64_mib_and_1024_terminals(sb):
    too_much = sh(sb, "fallocate -l 65M /dev/big", check=False)
    assert "No space left on device" in too_much.err
    # Opening them all would take a third of the host's own.
    assert "max=1024" in sh(sb, "grep /dev/pts /proc/mounts").out.replace(",", " ").split()


def test_a_cpu_limit_below_the_kernels_least_is_rounded_up(daemon):
    sb = daemon.create(cpu=(0.001, 0.001))
    quota = "cd /sys/fs/cgroup; cat cpu.max 2>/dev/null || cat cpu/cpu.cfs_[pq]*_us"
    assert sorted(map(int, sh(sb, quota).out.split())) == [1000, 100_000]


def test_a_functions_name_has_a_bound(daemon):
    for length, refusal in [(1000, "no mount of it"), (1001, "at most 1000 bytes")]:
        with pytest.raises(GRPCError, match=refusal):
            control(daemon, "FunctionCreate", function=api_pb2.Function(function_name="f" * length))


def test_the_gateways_figures_have_bounds(daemon, sb):
    gateway, command = Gateway(daemon), {"sandbox_id": sb.object_id, "command": "true"}
    assert gateway.ok("exec", **command, timeout=86400)["returncode"] == 0
    for reply, bound in [
        (gateway.post("exec", **command, timeout=86401), "at most 86400"),
        (gateway.post("create", cpu=[1, 1025]), "from 0.01 to 1024"),
        (gateway.post("create", memory=[1, (16 << 20) + 1]), "from 1 to 16777216"),
    ]:
        assert bound in error_of(reply, 400)["message"]


@pytest.mark.slow
def test_a_connection_holds_20000_streams(host):
    with closing(ThinGrpc(host.serve())) as client:
        headers = {":method": "POST", ":scheme": "http", ":path": CLIENT + "ClientHello"}
        headers |= {":authority": "localhost", "content-type": "application/grpc"}
        encoder = hpack.Encoder()
        block = encoder.encode(headers | client.metadata)
        # Each call stays open, waiting for its request.
        streams = range(1, 2 * 20_001, 2)
        client.socket.sendall(frame(HEADERS, END_HEADERS, streams[0], block))
        block = encoder.encode(headers | client.metadata)
        client.socket.sendall(b"".join(frame(HEADERS, END_HEADERS, n, block) for n in streams[1:]))
        kind = None
        while kind != RST_STREAM:
            length, kind, _, stream = struct.unpack(">3sBBI", client.reader.read(9))
            payload = client.reader.read(int.from_bytes(length))
        assert (stream, int.from_bytes(payload)) == (streams[-1], REFUSED_STREAM)


@pytest.mark.slow
def test_a_functions_container_holds_1024_connections(samples):
    count_connections = """
import resource, socket
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
address, held = ("127.0.0.1", int(os.environ["MODAL_SERVER_URL"].rsplit(":", 1)[1])), []
try:
    while len(held) < 1100:
        connection = socket.create_connection(address)
        connection.sendall(b"PRI * HTTP/2.0\\r\\n\\r\\nSM\\r\\n\\r\\n")
        if not connection.recv(1):
            break
        held.append(connection)
except ConnectionError:
    pass
result = len(held)
for connection in held:
    connection.close()
"""
    # The SDK has a few of its own.
    assert 1000 < samples.run.remote(count_connections) < 1024

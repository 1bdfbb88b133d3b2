"""Clients on bare sockets. They add next to nothing to a measurement, and can misbehave."""

import json
import socket
import struct
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urlsplit

import hpack

from support.busybox import BUSYBOX
from support.daemon import Daemon

CLIENT = "/modal.client.ModalClient/"
ROUTER = "/modal.task_command_router.TaskCommandRouter/"

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
END_STREAM, ACK, END_HEADERS = 1, 1, 4
_MAX_FRAME = 1 << 20
_MAX_WINDOW = (1 << 31) - 1


class _Connection:
    def __init__(self, daemon: Daemon, over: socket.socket | None = None):
        self.socket = over or socket.create_connection(("127.0.0.1", daemon.port))
        self.socket.settimeout(120)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.reader = self.socket.makefile("rb")

    def close(self) -> None:
        self.reader.close()
        self.socket.close()

    def vanish(self) -> None:
        """Ends the connection with a reset, as the kernel does for a killed process."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close()


class ThinGateway(_Connection):
    """The HTTP gateway, over one lasting connection."""

    def __init__(self, daemon: Daemon):
        super().__init__(daemon)
        self.base = urlsplit(daemon.variables["SANDLOT_GATEWAY_URL"]).path.rstrip("/")

    def send(self, route: str, **fields: object) -> None:
        body = json.dumps(fields)
        self.socket.sendall(
            f"POST {self.base}/sandbox/{route} HTTP/1.1\r\nHost: localhost\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )

    def post(self, route: str, **fields: object) -> Any:
        self.send(route, **fields)
        status, length = self.reader.readline(), 0
        while line := self.reader.readline().rstrip():
            if line.lower().startswith(b"content-length:"):
                length = int(line.partition(b":")[2])
        body = self.reader.read(length)
        assert status.startswith(b"HTTP/1.1 200"), (status, body)
        return json.loads(body)

    def create(self) -> str:
        """A busybox sandbox with hard memory and CPU limits."""
        limits = {"memory": [128, 256], "cpu": [1, 2], "timeout": 3600}
        return self.post("create", image=BUSYBOX, **limits)["sandbox_id"]

    def exec(self, sandbox_id: str, *command: str) -> str:
        reply = self.post("exec", sandbox_id=sandbox_id, command=command)
        assert reply["returncode"] == 0, reply
        return reply["stdout"]

    def terminate(self, sandbox_id: str) -> None:
        self.post("terminate", sandbox_id=sandbox_id)


class RpcError(Exception):
    def __init__(self, code: int, message: str):
        super().__init__(f"gRPC status {code}: {message}")
        self.code, self.message = code, message


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def framed(message: Any) -> bytes:
    """A protobuf message, or any bytes, behind gRPC's length prefix."""
    body = message if isinstance(message, bytes) else message.SerializeToString()
    return b"\0" + len(body).to_bytes(4) + body


class ThinGrpc(_Connection):
    """gRPC over cleartext HTTP/2. Requests must be small, and replies are read one at a time."""

    def __init__(self, daemon: Daemon, over: socket.socket | None = None):
        super().__init__(daemon, over)
        self.metadata = {
            "x-modal-token-id": daemon.variables["MODAL_TOKEN_ID"],
            "x-modal-token-secret": daemon.variables["MODAL_TOKEN_SECRET"],
            "x-modal-client-version": "1.7.1",
        }
        self._next_stream = 1
        self._buffer = memoryview(bytearray(_MAX_FRAME))
        # With no header table, each header block can be decoded alone, or not at all.
        settings = struct.pack(">HIHIHI", 1, 0, 4, _MAX_WINDOW, 5, _MAX_FRAME)
        window = frame(WINDOW_UPDATE, 0, 0, (_MAX_WINDOW - 65535).to_bytes(4))
        self.socket.sendall(PREFACE + frame(SETTINGS, 0, 0, settings) + window)

    def send(self, path: str, body: bytes, *, end: bool = True) -> int:
        """Starts a call, and returns its stream."""
        stream, self._next_stream = self._next_stream, self._next_stream + 2
        headers = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "localhost"}
        headers |= {"content-type": "application/grpc", "te": "trailers", **self.metadata}
        block = b"".join(b"\0" + _string(name) + _string(text) for name, text in headers.items())
        data = frame(DATA, END_STREAM if end else 0, stream, body)
        self.socket.sendall(frame(HEADERS, END_HEADERS, stream, block) + data)
        return stream

    def receive(self, stream: int) -> Iterator[memoryview]:
        """The reply's bytes, prefixes included. Each piece is overwritten by the next."""
        while len(head := self.reader.read(9)) == 9:
            kind, flags, is_ours = head[3], head[4], int.from_bytes(head[5:]) == stream
            payload = self._buffer[: int.from_bytes(head[:3])]
            self.reader.readinto(payload)
            if kind in (SETTINGS, PING) and not flags & ACK:
                self.socket.sendall(frame(kind, ACK, 0, bytes(payload) if kind == PING else b""))
            elif is_ours and kind == DATA:
                yield payload
            elif is_ours and kind == HEADERS and flags & END_STREAM:
                trailers = dict(hpack.Decoder().decode(bytes(payload)))
                if code := int(trailers["grpc-status"]):
                    raise RpcError(code, unquote(trailers.get("grpc-message", "")))
                return
            elif kind == GOAWAY or (is_ours and kind == RST_STREAM):
                break
        raise ConnectionError("the daemon ended the call without a status")

    def call(self, path: str, request: Any) -> bytes:
        """The body of a unary call's reply."""
        return b"".join(map(bytes, self.receive(self.send(path, framed(request)))))[5:]

    def enter(self, sandbox_id: str) -> str:
        """Takes on a sandbox's router token, and returns its task id."""
        from modal_proto import api_pb2 as api

        request = api.SandboxGetCommandRouterAccessRequest(sandbox_id=sandbox_id)
        reply = self.call(CLIENT + "SandboxGetCommandRouterAccess", request)
        jwt = api.SandboxGetCommandRouterAccessResponse.FromString(reply).jwt
        self.metadata["authorization"] = f"Bearer {jwt}"
        request = api.SandboxGetTaskIdRequest(sandbox_id=sandbox_id)
        reply = self.call(CLIENT + "SandboxGetTaskIdV2", request)
        return api.SandboxGetTaskIdResponse.FromString(reply).task_id

    def start_exec(self, task_id: str, exec_id: str, *command: str) -> None:
        from modal_proto import task_command_router_pb2 as router

        request = router.TaskExecStartRequest(
            task_id=task_id,
            exec_id=exec_id,
            command_args=command,
            stdout_config=router.TASK_EXEC_STDOUT_CONFIG_PIPE,
        )
        self.call(ROUTER + "TaskExecStart", request)

    def ask_for_stdout(self, task_id: str, exec_id: str) -> int:
        from modal_proto import task_command_router_pb2 as router

        request = router.TaskExecStdioReadRequest(task_id=task_id, exec_id=exec_id)
        return self.send(ROUTER + "TaskExecStdioRead", framed(request))


def _string(text: str) -> bytes:
    """HPACK's plain string."""
    return bytes(hpack.hpack.encode_integer(len(text), 7)) + text.encode()

"""Single RPCs, for what an SDK sends only when something has gone wrong."""

import asyncio
import ssl

from grpclib.client import Channel
from modal_proto import api_grpc, task_command_router_grpc

from support.daemon import Daemon


def credentials(daemon: Daemon) -> dict[str, str]:
    return {
        "x-modal-token-id": daemon.variables["MODAL_TOKEN_ID"],
        "x-modal-token-secret": daemon.variables["MODAL_TOKEN_SECRET"],
    }


def control(daemon: Daemon, method: str, metadata=None, *, tls=False, **fields):
    """Call the control plane, by default with the daemon's token."""
    metadata = credentials(daemon) if metadata is None else metadata
    return _call(daemon, api_grpc.ModalClientStub, method, metadata, tls, fields)


class Router:
    """Calls the router for one sandbox, and fills in its task id."""

    def __init__(self, daemon: Daemon, sandbox):
        self._daemon = daemon
        self.task_id = control(daemon, "SandboxGetTaskId", sandbox_id=sandbox.object_id).task_id
        self.token = control(daemon, "TaskGetCommandRouterAccess", task_id=self.task_id).jwt

    def __call__(self, method: str, **fields):
        stub = task_command_router_grpc.TaskCommandRouterStub
        metadata = {"authorization": f"Bearer {self.token}"}
        return _call(
            self._daemon, stub, method, metadata, False, fields | {"task_id": self.task_id}
        )


def _call(daemon, stub, name, metadata, tls, fields):
    async def call():
        async with Channel("127.0.0.1", daemon.port, ssl=_any_certificate() if tls else None) as to:
            method = getattr(stub(to), name)
            return await method(method.request_type(**fields), metadata=metadata)

    return asyncio.run(call())


def _any_certificate() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    return context

"""An app's stop reaches every sandbox, whenever it was created."""

import asyncio

import modal
from grpclib import GRPCError, Status
from grpclib.client import Channel
from modal_proto import api_grpc, api_pb2

from support import BUSYBOX
from support.wire import control, credentials


def test_no_sandbox_outlives_an_app_that_stops_while_it_is_being_created(daemon):
    app, metadata = daemon.app(), credentials(daemon)
    image = modal.Image.from_registry(BUSYBOX).build(app)
    # Each of these is looked up after the app is, which gives the stop time to come between.
    secret = control(daemon, "SecretGetOrCreate", **named_secret(app.name)).secret_id
    definition = api_pb2.Sandbox(image_id=image.object_id, secret_ids=[secret] * 100)
    create = api_pb2.SandboxCreateV2Request(app_id=app.app_id, definition=definition)

    async def race():
        async with Channel("127.0.0.1", daemon.port) as channel:
            stub = api_grpc.ModalClientStub(channel)
            calls = [stub.SandboxCreateV2(create, metadata=metadata) for _ in range(3)]
            stop = stub.AppStop(api_pb2.AppStopRequest(app_id=app.app_id), metadata=metadata)
            return await asyncio.gather(*calls, stop, return_exceptions=True)

    *replies, _ = asyncio.run(race())
    control(daemon, "SecretDelete", secret_id=secret)
    for reply in replies:
        if isinstance(reply, GRPCError):
            assert reply.status == Status.FAILED_PRECONDITION
        else:
            status = control(daemon, "SandboxGetStatus", sandbox_id=reply.sandbox_id).status
            assert status.termination_reason_str == "app_stopped"


def named_secret(name: str) -> dict:
    creation = api_pb2.OBJECT_CREATION_TYPE_CREATE_IF_MISSING
    return {"deployment_name": name, "object_creation_type": creation, "env_dict": {"A": "b"}}

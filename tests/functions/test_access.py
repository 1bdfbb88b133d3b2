"""What a function's container can reach through its listener."""

import os

import modal
import pytest
from grpclib import GRPCError, Status
from modal.exception import PermissionDeniedError
from modal_proto import api_pb2

from support import wire

# Calls one method on the container's own listener, and gives the reply or the status's name.
RPC = """
import asyncio, grpclib.client
from grpclib.const import Cardinality
from modal_proto import api_pb2

async def call():
    port = int(os.environ["MODAL_SERVER_URL"].rsplit(":", 1)[1])
    async with grpclib.client.Channel("127.0.0.1", port) as channel:
        kinds = type(request), api_pb2.BlobGetResponse
        stream = channel.request(path, Cardinality.UNARY_UNARY, *kinds, metadata=metadata)
        async with stream:
            await stream.send_message(request, end=True)
            await stream.recv_message()
try:
    asyncio.run(call())
    result = "OK"
except grpclib.GRPCError as error:
    result = error.status.name
"""

HTTP = """
import urllib.request, urllib.error
try:
    url = os.environ["MODAL_SERVER_URL"] + path
    result = urllib.request.urlopen(urllib.request.Request(url, body, headers)).status
except urllib.error.HTTPError as error:
    result = error.code
"""


def rpc(function, method, request, service="modal.client.ModalClient", metadata=None):
    return function.remote(RPC, path=f"/{service}/{method}", request=request, metadata=metadata)


def test_even_the_token_opens_no_control_route_gateway_or_dashboard(samples, python_daemon):
    token, empty = wire.credentials(python_daemon), api_pb2.BlobGetRequest()
    assert rpc(samples.run, "WorkspaceNameLookup", empty) == "OK"
    assert (
        rpc(samples.run, "ListFaults", empty, "sandlot.control.Control", token) == "UNAUTHENTICATED"
    )

    gateway = python_daemon.variables["SANDLOT_GATEWAY_URL"].removeprefix(python_daemon.url)
    dashboard = python_daemon.cli("dashboard").out.strip().removeprefix(python_daemon.url)
    headers = {"Authorization": f"Bearer {token['x-modal-token-secret']}"}
    routes = [(f"{gateway}/sandbox/create", b"{}"), ("/sandbox/create", b"{}"), (dashboard, None)]
    for path, body in routes:
        assert samples.run.remote(HTTP, path=path, body=body, headers=headers) == 404, path


def test_no_reply_to_a_container_holds_the_dashboards_token(samples, python_daemon):
    source = """
with modal.App().run() as app:
    result = app.get_dashboard_url()
"""
    dashboard = python_daemon.cli("dashboard").out.strip().removeprefix(python_daemon.url)
    token = max(dashboard.replace("=", "/").split("/"), key=len)
    assert token not in samples.run.remote(source)


def test_a_container_cannot_reach_another_functions_container(samples):
    other = samples.where.remote(0).replace("ta-", "sb-")
    assert modal.Sandbox.from_id(other).exec("true").wait() == 0
    for action in ("exec('true')", "terminate()"):
        with pytest.raises(PermissionDeniedError, match="another function's container"):
            samples.run.remote(f"modal.Sandbox.from_id(other).{action}", other=other)


def test_only_a_container_is_given_inputs(samples, python_daemon):
    with pytest.raises(GRPCError) as caught:
        wire.control(python_daemon, "FunctionGetInputs", function_id=samples.add.object_id)
    assert caught.value.status == Status.PERMISSION_DENIED


def test_a_restricted_container_downloads_no_blob_but_its_input(samples, python_daemon):
    large = os.urandom(20_000)
    call = samples.add.spawn(large, b"")
    call.get()
    outputs = wire.control(python_daemon, "FunctionGetOutputs", function_call_id=call.object_id)
    request = api_pb2.BlobGetRequest(blob_id=outputs.outputs[0].result.data_blob_id)
    assert rpc(samples.run, "BlobGet", request) == "OK"
    assert rpc(samples.run_restricted, "BlobGet", request) == "UNAUTHENTICATED"

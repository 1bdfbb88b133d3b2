"""One port, one token, and the answer to what is not served."""

import re
import urllib.error
import urllib.request

import modal
import pytest
from grpclib import GRPCError, Status
from modal_proto import api_pb2, task_command_router_pb2

from support import REPO
from support.wire import Router, control, credentials


def status_of(call, *arguments, **options) -> Status:
    try:
        call(*arguments, **options)
    except GRPCError as error:
        return error.status
    return Status.OK


def declared(service_file: str) -> set[str]:
    return set(re.findall(r"rpc (\w+)\((?!stream)", (REPO / "proto" / service_file).read_text()))


def test_one_port_speaks_grpc_with_and_without_tls_and_http(daemon):
    for tls in (False, True):
        assert control(daemon, "AuthTokenGet", tls=tls).token.count(".") == 2
    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.urlopen(f"{daemon.url}/sandbox/status", b"{}")
    assert refusal.value.code == 401


def test_every_control_plane_call_needs_the_token(daemon):
    good = credentials(daemon)
    wrong = good | {"x-modal-token-secret": good["x-modal-token-secret"][:-1]}
    service = api_pb2.DESCRIPTOR.services_by_name["ModalClient"]
    for method in declared("modal/client/service.proto") & set(service.methods_by_name):
        for metadata in ({}, wrong):
            assert status_of(control, daemon, method, metadata) == Status.UNAUTHENTICATED, method
    assert status_of(control, daemon, "ClientHello", good) == Status.OK


def test_every_router_call_needs_a_token(daemon, sb):
    router = Router(daemon, sb)
    assert status_of(router, "TaskContainerList") == Status.OK
    router.token = router.token[:-4] + "AAAA"
    service = task_command_router_pb2.DESCRIPTOR.services_by_name["TaskCommandRouter"]
    for method in declared("modal/router/service.proto"):
        if "task_id" in service.methods_by_name[method].input_type.fields_by_name:
            assert status_of(router, method) == Status.UNAUTHENTICATED, method


def test_a_wrong_token_is_an_auth_error_that_names_the_fix(daemon):
    client = modal.Client.from_credentials("ak-wrong", "as-wrong")
    with pytest.raises(modal.exception.AuthError, match="sandlot env"):
        modal.App.lookup("any", client=client)


def test_every_rpc_that_is_not_served_says_so_by_name(daemon):
    service = api_pb2.DESCRIPTOR.services_by_name["ModalClient"]
    served = declared("modal/client/service.proto")
    others = [m.name for m in service.methods if m.name not in served and not m.client_streaming]
    assert len(others) > 100
    for method in others:
        with pytest.raises(GRPCError) as refusal:
            control(daemon, method)
        assert refusal.value.status == Status.UNIMPLEMENTED
        assert method in refusal.value.message and "sandlot" in refusal.value.message


def test_no_empty_request_gets_an_answer_that_the_sdk_would_retry(host):
    daemon = host.serve()
    retried = {Status.INTERNAL, Status.UNKNOWN, Status.UNAVAILABLE, Status.CANCELLED}
    service = api_pb2.DESCRIPTOR.services_by_name["ModalClient"]
    methods = declared("modal/client/service.proto") & set(service.methods_by_name)
    statuses = {method: status_of(control, daemon, method) for method in methods}
    assert {method for method, status in statuses.items() if status in retried} == set()

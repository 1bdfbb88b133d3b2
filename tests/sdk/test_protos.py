"""proto/ is our own subset of Modal's two services. It has to agree with each SDK's descriptors.

Names have moved between SDK versions, so fields are matched by number.
"""

from collections.abc import Iterator

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool
from modal_proto import api_pb2, task_command_router_pb2

from support import BUILD_DIR, REPO, base_env, run, sdk

SERVICES = [
    api_pb2.DESCRIPTOR.services_by_name["ModalClient"],
    task_command_router_pb2.DESCRIPTOR.services_by_name["TaskCommandRouter"],
]


@pytest.fixture(scope="module")
def ours(tmp_path_factory) -> descriptor_pool.DescriptorPool:
    output = tmp_path_factory.mktemp("protos") / "descriptors.binpb"
    protoc = [BUILD_DIR / "venv/bin/python", "-m", "grpc_tools.protoc", "-I", REPO / "proto"]
    sources = sorted((REPO / "proto/modal").rglob("*.proto"))
    run([*protoc, "--include_imports", f"--descriptor_set_out={output}", *sources], env=base_env())
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(output.read_bytes()).file:
        pool.Add(file)
    return pool


def shape(field) -> dict[str, object]:
    repeated = field.is_repeated if hasattr(field, "is_repeated") else field.label == 3
    return {"type": field.type, "repeated": repeated}


def presence(field) -> tuple[bool, bool]:
    """Whether it can be unset, and whether it is one of a choice. Neither changes its encoding."""
    oneof = field.containing_oneof
    return field.has_presence, bool(oneof and not oneof.name.startswith("_"))


def compare(our_message, their_message, seen: set) -> Iterator[tuple[str, str]]:
    """Each disagreement's kind (missing, renamed, presence or changed), and its place."""
    if (our_message.full_name, their_message.full_name) in seen:
        return
    seen.add((our_message.full_name, their_message.full_name))
    for field in our_message.fields:
        theirs = their_message.fields_by_number.get(field.number)
        if theirs is None:
            yield "missing", field.full_name
        elif shape(field) != shape(theirs):
            yield "changed", f"{field.full_name}: {shape(field)} against {shape(theirs)}"
        else:
            if field.name != theirs.name:
                yield "renamed", field.full_name
            if presence(field) != presence(theirs):
                yield "presence", field.full_name
            if field.message_type:
                yield from compare(field.message_type, theirs.message_type, seen)
            for value in field.enum_type.values if field.enum_type else ():
                their_value = theirs.enum_type.values_by_number.get(value.number)
                if their_value is None or their_value.name != value.name:
                    yield "renamed" if their_value else "missing", value.name


@pytest.fixture(scope="module")
def disagreements(ours) -> list[tuple[str, str]]:
    found, seen = [], set()
    for service in SERVICES:
        for method in ours.FindServiceByName(service.full_name).methods:
            theirs = service.methods_by_name.get(method.name)
            if theirs is None:
                found.append(("missing", method.name))
                continue
            streams = [(each.client_streaming, each.server_streaming) for each in (method, theirs)]
            if streams[0] != streams[1]:
                found.append(("changed", method.name))
            found += compare(method.input_type, theirs.input_type, seen)
            found += compare(method.output_type, theirs.output_type, seen)
    assert len(seen) > 100
    return found


def test_what_this_sdk_has_is_encoded_as_we_expect(disagreements):
    assert [where for kind, where in disagreements if kind == "changed"] == []


@sdk(since="1.7")
def test_the_newest_sdk_has_all_that_we_declare_under_the_same_names(disagreements):
    assert disagreements == []


def test_a_field_of_another_type_is_noticed():
    wait, exec_wait = api_pb2.SandboxWaitRequest, task_command_router_pb2.TaskExecWaitRequest
    kinds = [kind for kind, _ in compare(wait.DESCRIPTOR, exec_wait.DESCRIPTOR, set())]
    assert kinds == ["renamed", "changed"]

"""crates/server/fields classes every request field, so that no option is silently ignored."""

import copy
import tomllib

import pytest
from modal_proto import api_pb2, task_command_router_pb2

from support import REPO

REQUESTS = [
    api_pb2.SandboxCreateRequest,
    api_pb2.SandboxCreateV2Request,
    api_pb2.SandboxContainerCreateV2Request,
    api_pb2.ImageGetOrCreateRequest,
    task_command_router_pb2.TaskExecStartRequest,
    task_command_router_pb2.TaskContainerCreateRequest,
]


@pytest.fixture(scope="module")
def table() -> dict[str, dict]:
    files = (REPO / "crates/server/fields").glob("*.toml")
    return {name: each for file in files for name, each in tomllib.loads(file.read_text()).items()}


def unclassed(table: dict[str, dict]) -> set[str]:
    """The SDK's fields that the table lacks. Below REQUESTS it follows every honoured field."""
    found, seen = set(), set()

    def check(message, deep: bool) -> None:
        classes = table.get(message.full_name, {})
        classed = {name for names in classes.values() for name in names}
        found.update(field.full_name for field in message.fields if field.name not in classed)
        for field in message.fields if deep else ():
            inner = field.message_type
            is_followed = inner and field.name in classes.get("honoured", ())
            if is_followed and not inner.GetOptions().map_entry and inner not in seen:
                seen.add(inner)
                check(inner, deep)

    for request in REQUESTS:
        check(request.DESCRIPTOR, deep=True)
    for name in table:
        check(api_pb2.DESCRIPTOR.pool.FindMessageTypeByName(name), deep=False)
    return found


def test_the_table_has_every_field_of_the_newest_sdk(table):
    assert unclassed(table) == set()


def test_a_field_or_a_nested_message_that_the_table_lacks_is_noticed(table):
    table = copy.deepcopy(table)
    table["modal.client.Resources"]["honoured"].remove("milli_cpu")
    del table["modal.client.Probe.ExecCommand"]
    assert unclassed(table) == {
        "modal.client.Resources.milli_cpu",
        "modal.client.Probe.ExecCommand.argv",
    }

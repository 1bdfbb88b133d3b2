"""Bounds on sandboxes and commands: the last value passes, and the next is refused."""

import modal
import pytest
from grpclib import GRPCError, Status
from modal.exception import InvalidError, ResourceExhaustedError

from support import BUSYBOX, sh
from support.wire import Router, control

KIB = 1 << 10


@pytest.mark.parametrize(
    ("option", "last", "past", "message"),
    [
        ("timeout", 10, 9, "between 10s and 86400s"),
        ("timeout", 86400, 86401, "between 10s and 86400s"),
        ("cpu", 64, 64.001, "at most 64 cores"),
        ("memory", 344064, 344065, "at most 344064 MiB"),
        ("tags", {"k": "v" * (64 * KIB - 1)}, {"k": "v" * 64 * KIB}, "64 KiB"),
        ("env", {"K": "v" * (128 * KIB - 3)}, {"K": "v" * (128 * KIB - 2)}, "128 KiB"),
    ],
    ids=["shortest", "longest", "cpu", "memory", "tags", "variable"],
)
def test_an_option_of_create_has_a_bound(daemon, option, last, past, message):
    assert daemon.create("echo", "ran", **{option: last}).stdout.read() == "ran\n"
    with pytest.raises(InvalidError, match=message):
        daemon.create(**{option: past})


@pytest.mark.parametrize(
    ("field", "last", "past", "message"),
    [
        ("command_args", ["true"] + ["x" * 1023] * 255, ["true"] + ["x" * 1023] * 256, "256 KiB"),
        ("exec_id", "e" * 256, "e" * 257, "256 bytes"),
    ],
    ids=["arguments", "id"],
)
def test_a_field_of_exec_has_a_bound(daemon, sb, field, last, past, message):
    router, usual = Router(daemon, sb), {"exec_id": "e", "command_args": ["true"]}
    with pytest.raises(GRPCError, match=message) as refusal:
        router("TaskExecStart", **usual | {field: past})
    assert refusal.value.status == Status.INVALID_ARGUMENT
    request = usual | {field: last}
    router("TaskExecStart", **request)
    ended = router("TaskExecWait", exec_id=request["exec_id"])
    assert (ended.WhichOneof("exit_status"), ended.code) == ("code", 0)


def test_an_apps_tags_and_description_have_bounds(daemon):
    last, past = {"k": "v" * (64 * KIB - 1)}, {"k": "v" * 64 * KIB}
    app_id = control(daemon, "AppCreate", description="d" * 64 * KIB, tags=last).app_id
    for method, fields in [
        ("AppCreate", {"description": "d" * (64 * KIB + 1)}),
        ("AppCreate", {"tags": past}),
        ("AppSetTags", {"app_id": app_id, "tags": past}),
        ("AppPublish", {"app_id": app_id, "tags": past}),
    ]:
        with pytest.raises(GRPCError, match="64 KiB") as refusal:
            control(daemon, method, **fields)
        assert refusal.value.status == Status.INVALID_ARGUMENT
    assert control(daemon, "AppGetTags", app_id=app_id).tags == last
    control(daemon, "AppStop", app_id=app_id)


def test_a_sandbox_runs_64_sidecars_at_once(daemon, sb):
    image = modal.Image.from_registry(BUSYBOX).build(daemon.app())

    def add(name: str):
        return sb._experimental_sidecars.create("sleep", "600", name=name, image=image)

    sidecars = [add(f"side-{n}") for n in range(64)]
    with pytest.raises(ResourceExhaustedError, match="at most 64 sidecars"):
        add("one-more")
    sidecars[0].terminate(wait=True)
    assert sh(add("one-more"), "echo up").out == "up\n"

"""What an SDK sends again after a broken connection takes effect once, and loses nothing."""

import modal
import pytest
from grpclib import GRPCError, Status
from modal_proto import api_pb2

from support import BUSYBOX, sh, unique
from support.wire import Router, control, credentials

PIPE = 1


@pytest.fixture
def router(daemon, sb) -> Router:
    return Router(daemon, sb)


def start(router: Router, script: str) -> None:
    command = ["sh", "-c", script]
    router("TaskExecStart", exec_id="e", command_args=command, stdout_config=PIPE)


def read(router: Router, offset: int = 0) -> bytes:
    chunks = [reply.data for reply in router("TaskExecStdioRead", exec_id="e", offset=offset)]
    assert all(chunks)
    return b"".join(chunks)


@pytest.mark.parametrize("method", ["SandboxCreate", "SandboxCreateV2"])
def test_a_retried_create_makes_one_sandbox(daemon, method):
    app = daemon.app()
    image = modal.Image.from_registry(BUSYBOX).build(app)
    definition = api_pb2.Sandbox(image_id=image.object_id, timeout_secs=60)

    def create(key: str) -> str:
        metadata = credentials(daemon) | {"x-idempotency-key": key}
        return control(
            daemon, method, metadata, app_id=app.app_id, definition=definition
        ).sandbox_id

    key = unique()
    first, retried, other = create(key), create(key), create(unique())
    assert first == retried != other
    assert [sb.terminate(wait=True) for sb in modal.Sandbox.list(app_id=app.app_id)] == [137, 137]


def test_a_retried_exec_starts_one_process(sb, router):
    for _ in range(3):
        start(router, "echo ran >> /tmp/runs")
        assert router("TaskExecWait", exec_id="e").WhichOneof("exit_status") == "code"
    assert sh(sb, "cat /tmp/runs").out == "ran\n"


def test_output_is_read_again_from_any_offset(router):
    start(router, "seq 400000")
    expected = "".join(f"{n}\n" for n in range(1, 400001)).encode()
    for offset in (0, 1, 65535, 65536, 1 << 20, len(expected) - 1, len(expected), 0):
        assert read(router, offset) == expected[offset:]


def test_input_that_is_sent_again_is_dropped_and_a_gap_is_refused(router):
    start(router, "cat")
    for offset, data in ((0, b"abc"), (0, b"abc"), (1, b"bcde")):
        router("TaskExecStdinWrite", exec_id="e", offset=offset, data=data)
    with pytest.raises(GRPCError):
        router("TaskExecStdinWrite", exec_id="e", offset=6, data=b"gap")
    assert router("TaskExecStdinStatus", exec_id="e").num_bytes_written == 5

    for _ in range(2):
        router("TaskExecStdinWrite", exec_id="e", offset=5, data=b"f", eof=True)
    assert read(router) == b"abcdef"
    with pytest.raises(GRPCError) as refusal:
        router("TaskExecStdinWrite", exec_id="e", offset=6, data=b"late")
    assert refusal.value.status == Status.FAILED_PRECONDITION


def test_input_for_the_main_process_is_numbered_so_that_a_retry_is_dropped(daemon):
    sb = daemon.create("cat")
    for index, data, eof in ((1, b"a", False), (1, b"a", False), (2, b"b", True)):
        control(
            daemon, "SandboxStdinWrite", sandbox_id=sb.object_id, index=index, input=data, eof=eof
        )
    assert sb.stdout.read() == "ab"

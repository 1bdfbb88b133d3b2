"""Calling functions, and how a call can fail."""

import hashlib
import os
import traceback

import modal
import pytest
from modal.exception import AuthError, FunctionTimeoutError, RemoteError

from support import covers, sdk, unique, wait_until

pytestmark = sdk(since="1.4.3")


@covers("App.function", "App.run", "Function.remote", evidence="sdk docs")
def test_a_call_runs_in_a_container_which_the_next_call_reuses(samples):
    source = "result = os.environ['MODAL_TASK_ID'], os.getcwd(), modal.is_local(), number + 1"
    task_id, *rest = samples.run.remote(source, number=1)
    assert task_id.startswith("ta-") and rest == ["/root", False, 2]
    assert samples.run.remote(source, number=2) == (task_id, "/root", False, 3)


@covers("Function.map", "Function.starmap", "Function.for_each", evidence="sdk docs")
def test_map_keeps_the_order_of_its_inputs(samples):
    assert list(samples.add.map(range(120), kwargs={"right": 1})) == list(range(1, 121))
    assert list(samples.add.starmap([(1, 2), ("a", "b")])) == [3, "ab"]
    assert list(samples.add.map([])) == []
    with pytest.raises(TypeError):
        samples.add.for_each([1, None])


@covers("Function.spawn", "FunctionCall.get", "FunctionCall.from_id", evidence="sdk docs")
def test_a_spawned_result_can_be_waited_for_and_read_again(samples):
    call = samples.add.spawn(2, 3)
    assert call.get() == 5
    assert modal.FunctionCall.from_id(call.object_id).get(timeout=0) == 5
    with pytest.raises(modal.exception.NotFoundError):
        modal.FunctionCall.from_id("fc-unknown").get(timeout=0)


def test_large_arguments_and_results_travel_as_blobs(samples):
    source = "result = data[::-1]"
    for function in (samples.run, samples.run_restricted):
        large, medium = os.urandom(3 << 20), os.urandom(20_000)
        answer = function.remote(source, data=large)
        assert hashlib.md5(answer).digest() == hashlib.md5(large[::-1]).digest()
        assert function.spawn(source, data=medium).get() == medium[::-1]


def test_an_exception_arrives_with_its_remote_frames(samples):
    with pytest.raises(ZeroDivisionError) as caught:
        samples.divide.remote(1, 0)
    frame = traceback.extract_tb(caught.tb)[-1]
    assert frame.filename.endswith("/root/sample_functions.py") and frame.name == "divide"
    with pytest.raises(SystemExit):
        samples.run.remote("sys.exit(3)")


@covers("FunctionCall.cancel", evidence="sdk docs")
def test_cancel_stops_a_running_input_and_drops_a_waiting_one(samples):
    container = samples.nap.remote(0)
    running, waiting = samples.nap.spawn(1000), samples.nap.spawn(1000)
    with pytest.raises((TimeoutError, modal.exception.TimeoutError)):
        running.get(timeout=0.1)
    for call in (waiting, running):
        call.cancel()
        with pytest.raises(RemoteError, match="cancelled"):
            call.get()
    assert samples.nap.remote(0) == container

    samples.nap.spawn(1000).cancel(terminate_containers=True)
    assert samples.nap.remote(0) != container


def test_retries_cover_exceptions_and_the_caller_sees_the_last_attempt(samples):
    assert list(samples.fail_at_first.starmap([(unique(), 2), (unique(), 0)])) == [3, 1]
    with pytest.raises(KeyError, match="attempt 3"):
        samples.fail_at_first.remote(unique(), 3)


def test_an_input_that_overruns_its_timeout_fails(samples):
    with pytest.raises(FunctionTimeoutError, match="timeout of 1s"):
        samples.overrun.remote()


def test_a_memory_kill_reaches_the_caller_with_its_cause(samples):
    with pytest.raises(RemoteError, match="3 attempts.*memory limit"):
        samples.hog.remote()


def test_max_containers_caps_a_map(samples):
    assert len(set(samples.where.map(range(30)))) <= 2


def test_a_single_use_container_takes_one_input(samples):
    assert samples.where_once.remote() != samples.where_once.remote()


def test_a_function_can_call_itself_at_its_cap(samples):
    assert samples.factorial.remote(3) == 6


def test_the_image_and_secrets_shape_the_container(samples):
    workdir, variables = samples.surroundings.remote()
    assert workdir == "/srv"
    assert (variables["FROM_SECRET"], variables["FROM_ENV"]) == ("hidden", "shown")
    assert variables["PYTHONPATH"] == "/pkg/:/root/:/opt/own"
    assert not {"MODAL_TOKEN_ID", "MODAL_TOKEN_SECRET", "MODAL_SANDBOX_ID"} & set(variables)


def test_a_blocked_function_wraps_a_sandbox_and_is_warned_if_that_is_open(samples, python_daemon):
    warning = "Function grade has block_network=True, but creates a Sandbox without it"
    assert samples.grade.remote("print(6 * 7)", block_network=True) == "42\n"
    assert warning not in python_daemon.log()
    assert samples.grade.remote("print(6 * 7)") == "42\n"
    wait_until(lambda: warning in python_daemon.log(), "the warning")


@pytest.mark.parametrize(
    "source",
    [
        "modal.Sandbox.create()",
        "modal.Secret.from_name('any').hydrate()",
        "import sample_functions; sample_functions.add.remote(1)",
    ],
)
def test_a_restricted_function_cannot_use_the_api(samples, source):
    with pytest.raises(AuthError, match="restrict_modal_access"):
        samples.run_restricted.remote(source)

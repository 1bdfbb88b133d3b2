"""A function's container is a sandbox: the clock, faults, records and the report apply to it."""

import json

import modal
import pytest
from modal.exception import FunctionTimeoutError, InvalidError, RemoteError

from support import BUSYBOX, unique, wait_until
from support.functions import PROGRAMS, containers_of


def explain(daemon, task_id):
    return daemon.explain(task_id.replace("ta-", "sb-"))


def test_an_idle_container_ends_after_its_scaledown_window(samples, python_daemon):
    task_id = samples.where.remote(0)
    account = explain(python_daemon, task_id)
    assert (account["state"], account["tags"]) == ("ready", {"function": "where"})
    python_daemon.advance("61s")
    assert (
        wait_until(lambda: explain(python_daemon, task_id)["termination_reason"]) == "idle_timeout"
    )
    assert samples.where.remote(0) != task_id


def test_retries_cover_timeouts_and_follow_the_clock(python_daemon):
    app = modal.App()
    retries = modal.Retries(max_retries=1, initial_delay=50)

    @app.function(serialized=True, timeout=600, startup_timeout=86_400, retries=retries)
    def stall():
        import time

        print("stalling", flush=True)
        time.sleep(1000)

    def is_stalling(attempts: int) -> bool:
        ids = [each["id"] for each in containers_of(python_daemon, stall)]
        printed = [(explain(python_daemon, each)["main"] or {}).get("stdout_end") for each in ids]
        return printed == ["stalling\n"] * attempts

    def reasons():
        return [each["termination_reason"] for each in containers_of(python_daemon, stall)]

    with app.run():
        call = stall.spawn()
        wait_until(lambda: is_stalling(1), "the first attempt")
        python_daemon.advance("601s")
        python_daemon.advance("50s")
        wait_until(lambda: is_stalling(2), "the second attempt")
        python_daemon.advance("601s")
        with pytest.raises(FunctionTimeoutError):
            call.get()
        wait_until(lambda: all(reasons()), "the containers to end")
        assert reasons() == ["timeout", "timeout"]


def test_a_preempted_input_runs_again(samples, python_daemon):
    source = "result = os.environ['MODAL_TASK_ID']; time.sleep(1000 if result == doomed else 0)"
    doomed = samples.run.remote(source, doomed=None)
    call = samples.run.spawn(source, doomed=doomed)
    python_daemon.cli("kill", doomed.replace("ta-", "sb-"), "--reason", "preempted")
    assert call.get() != doomed
    assert explain(python_daemon, doomed)["termination_reason"] == "preempted"


@pytest.mark.parametrize(
    ("rule", "error", "cause", "patience", "starts"),
    [
        ('terminate = "start_failed"', RemoteError, r"to start 3 times.*\(injected\)", 300, 3),
        ('delay_start = "1h"', FunctionTimeoutError, "startup_timeout of 1s", 1, 1),
    ],
)
def test_a_container_that_cannot_start_is_given_up(
    python_daemon, rule, error, cause, patience, starts
):
    name, app = unique().replace("-", "_"), modal.App()
    function = app.function(name=name, serialized=True, startup_timeout=patience)(lambda: None)
    rules = f'[[rule]]\nmatch = {{ tags = {{ function = "{name}" }} }}\n{rule}\n'
    python_daemon.cli("fault", "load", python_daemon.host.write(f"{name}.toml", rules))
    try:
        with app.run():
            with pytest.raises(error, match=cause):
                function.remote()
            assert len(containers_of(python_daemon, function)) == starts
    finally:
        python_daemon.cli("fault", "clear")


def test_an_entrypoint_that_exits_is_reported_with_its_output(python_daemon):
    app = modal.App()
    image = modal.Image.debian_slim().entrypoint(["sh", "-c", "echo no licence >&2; exit 7"])
    function = app.function(name="f", serialized=True, image=image)(lambda: None)
    with app.run(), pytest.raises(RemoteError, match=r"(?s)code 7.*no licence"):
        function.remote()


def test_an_image_without_python_is_refused(python_daemon):
    app = modal.App()
    app.function(name="f", serialized=True, image=modal.Image.from_registry(BUSYBOX))(lambda: None)
    with pytest.raises(InvalidError, match="must have `python`.*add_python="), app.run():
        pass


def test_a_timeout_over_a_day_is_refused(python_daemon):
    app = modal.App()
    app.function(name="f", serialized=True, timeout=86_401)(lambda: None)
    with pytest.raises(InvalidError, match="at most 86400s"), app.run():
        pass


def test_an_exception_that_is_too_long_to_keep_is_reported_as_that(samples):
    source = "raise ValueError('x' * (17 << 20))"
    with pytest.raises(RemoteError, match="over 16 MiB"):
        samples.run.remote(source)


def test_a_function_mounts_volumes(python_daemon):
    app = modal.App()
    with modal.Volume.ephemeral() as volume:

        @app.function(serialized=True, volumes={"/data": volume})
        def write(text):
            with open("/data/note", "w") as file:
                file.write(text)
            volume.commit()

        with app.run():
            write.remote("kept")
            assert b"".join(volume.read_file("note")) == b"kept"


def test_the_wrapper_runs_offline_and_the_report_finds_its_open_sandbox(samples, python_host):
    """`samples` has been the one run with the network."""
    program = f"""
        import sys
        sys.path.append({str(PROGRAMS)!r})
        from sample_functions import app, grade
        with app.run():
            print(grade.remote("print(1)", block_network=True), grade.remote("print(2)"))
    """
    report = python_host.folder / "functions-report.json"
    result = python_host.run_python(program, "--fresh", "--offline", "--report", report)
    assert result.out.split() == ["1", "2"]
    report = json.loads(report.read_text())
    (wrapper,) = [each for each in report["sandboxes"] if each["function_id"]]
    (opened,) = [each for each in report["sandboxes"] if not each["block_network"]]
    assert opened["parent_id"] == wrapper["id"]
    findings = [(each["kind"], each["sandbox_id"]) for each in report["findings"]]
    assert ("open_network", opened["id"]) in findings
    assert {kind for kind, id in findings if id == wrapper["id"]} <= {"stand_in_image"}
    assert [kind for kind, _ in findings].count("open_network") == 1


def test_a_deployed_app_outlives_its_daemon(python_host):
    name = unique()
    deploy = f"""
        import modal, os
        app = modal.App({name!r})

        @app.function(secrets=[modal.Secret.from_dict({{"WORD": "remembered"}})])
        def recall():
            return os.environ["WORD"]

        if __name__ == "__main__":
            app.deploy()
    """
    call = f"""
        import modal, modal.experimental, pytest
        recall = modal.Function.from_name({name!r}, "recall")
        print(recall.remote())
        modal.experimental.stop_app({name!r})
        with pytest.raises(modal.exception.NotFoundError):
            recall.remote()
    """
    python_host.run_python(deploy)
    assert python_host.run_python(call).out == "remembered\n"


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_function_and_its_sandbox_run_on_python_3_13(python_daemon):
    result = python_daemon.python(
        """
        import sys, modal
        app = modal.App()
        image = modal.Image.from_registry("python:3.13-slim")

        @app.function(image=image)
        def versions(padding):
            sandbox = modal.Sandbox.create("python", "--version", image=image)
            return sys.version_info[:2], sandbox.stdout.read()[:11], padding

        if __name__ == "__main__":
            with app.run():
                *found, padding = versions.remote(bytes(3 << 20))
                print(*found, len(padding))
    """,
        timeout=1200,
    )
    assert result.out == f"(3, 13) Python 3.13 {3 << 20}\n"


@pytest.mark.slow
def test_an_sdk_that_does_not_upload_itself_is_fetched(python_daemon, python_host):
    source = """
        import modal
        app = modal.App()

        @app.function()
        def version():
            return modal.__version__

        if __name__ == "__main__":
            with app.run():
                print(version.remote())
    """
    result = python_daemon.python(source, env={"MODAL_SYNC_ENTRYPOINT": "0"})
    assert result.out == f"{modal.__version__}\n"

"""`sandlot sweep`."""

import json
import os
import shlex
import signal
import subprocess
import sys
import textwrap

import modal
import pytest

from support import BUSYBOX, REPO, sh, usage, wait_until
from support.images import listed
from support.volumes import texts, upload
from support.warm import warm_python

REPEATS = int(os.environ.get("SWEEP_REPEATS", 1))
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SDK = f"""
import modal
app = modal.App.lookup("swept", create_if_missing=True)
image = modal.Image.from_registry("{BUSYBOX}")
"""


def sweep(host, command, *options, patience="3m"):
    """The default timeout follows the clean run, which has the machine to itself, unlike a case."""
    options = ["--out", "out", "--timeout", patience, *options]
    result = host.cli("sweep", *options, "--", *command, check=False, timeout=800)
    assert result.code in (0, 1), result
    summary = json.loads((host.folder / "out/sweep.json").read_text())
    assert summary["version"] == 1
    return result, summary["cases"]


def with_sdk(host, source: str) -> list:
    return [*warm_python(), host.write("program.py", SDK + textwrap.dedent(source))]


def outcomes(cases) -> dict[str, str]:
    return {case["fault"]: case["outcome"] for case in cases}


@pytest.fixture
def example(host):
    host.cli("image", "tag", BUSYBOX, "busybox")
    return lambda name: [*warm_python(), REPO / "examples/sweep" / name]


def test_the_example_has_a_leak_a_hang_and_a_wrong_score_and_each_file_replays(host, example):
    def sweep_harness():
        return sweep(host, example("harness.py"), "--jobs", 6, patience="1m")

    result, cases = sweep_harness()
    found = outcomes(cases)
    assert result.code == 1 and "not_fired" not in found.values()
    assert found["sandbox 1 is preempted before `test -d /tmp`"] == "hung"
    assert found["sandbox 1 is preempted before `sh /tmp/answer`"] == "changed"
    [leak] = [case for case in cases if case["outcome"] == "leaked"]
    assert leak["fault"].startswith("the exec call for `sh -c echo")
    assert found["sandbox 1 starts late"] == found["sandbox 1 is slow to terminate"] == "survived"
    assert result.out.startswith("hung") and "`score: 1 of 3` in place of" in result.out

    replays = [shlex.split(line) for line in result.out.splitlines() if "sandlot run" in line]
    assert len(replays) == sum(it not in ("survived", "not_fired") for it in found.values())
    for case, replay in zip(cases, replays, strict=False):
        assert f"out/{case['file']}" in replay
        kept = host.folder / "out" / case["file"].removesuffix(".toml")
        report = json.loads((kept / "report.json").read_text())
        if case["outcome"] != "hung":
            again = host.cli(*replay[1:], check=False)
            assert (again.code, again.out) == (report["exit_code"], (kept / "stdout").read_text())
            assert ("leaked" in again.err) == (case["outcome"] == "leaked")
    for _ in range(REPEATS - 1):
        assert outcomes(sweep_harness()[1]) == found


def test_the_mended_example_survives_every_fault(host, example):
    for _ in range(REPEATS):
        result, cases = sweep(host, example("mended.py"), "--fail-on", "hung,leaked,changed,failed")
        assert result.code == 0 and {case["outcome"] for case in cases} == {"survived"}, result.out


def test_a_loop_counts_once_and_the_most_different_cases_come_first(host):
    program = """
        for number in range(12):
            sandbox = modal.Sandbox.create(app=app, image=image, name=f"task-{number}")
            sandbox.exec("echo", "x" * (number + 1)).wait()
            sandbox.terminate()
    """
    result, cases = sweep(host, with_sdk(host, program), "--max-cases", 4)
    assert "running 4 of 14 cases" in result.err
    assert len({case["file"][4:] for case in cases}) == 4


def test_a_main_command_is_cut_off_and_a_skipped_wait_times_nothing_out(host):
    program = """
        other = modal.Sandbox.create(app=app, image=image, timeout=20)
        try:
            healthy = other.exec("sleep", "0.5", timeout=20)
            job = modal.Sandbox.create("true", app=app, image=image)
            job.wait(raise_on_termination=False)
            print(job.returncode, healthy.wait())
        finally:
            other.terminate()
    """
    found = outcomes(sweep(host, with_sdk(host, program), "--jobs", 4)[1])
    assert found["sandbox 2 starts late"] == "survived"
    assert found["sandbox 2 is preempted during its main command"] == "changed"
    assert found["sandbox 1 is preempted during `sleep 0.5`"] == "failed"


def test_each_case_has_its_own_copy_of_the_homes_objects(host):
    daemon = host.serve()
    volume = modal.Volume.from_name("data", create_if_missing=True)
    upload(volume, {"d/count": "1"})
    modal.Secret.objects.create("key", {"KEY": "value"})
    modal.Dict.from_name("seen", create_if_missing=True)["runs"] = 0
    source = daemon.create()
    sh(source, "echo saved > /saved")
    source.snapshot_filesystem().publish("saved")
    images = listed(host, "--all")
    program = """
        seen, saved = modal.Dict.from_name("seen"), modal.Image.from_name("saved")
        seen["runs"] += 1
        script = "echo 2 >> /v/d/count; cat /v/d/count /saved; echo $KEY"
        volumes, key = {"/v": modal.Volume.from_name("data")}, modal.Secret.from_name("key")
        options = {"app": app, "image": saved, "volumes": volumes, "secrets": [key]}
        job = modal.Sandbox.create("sh", "-c", script, **options)
        print(seen["runs"], job.stdout.read().split())
        job.wait()
        modal.Image.objects.delete(saved.object_id)
    """
    sweep(host, with_sdk(host, program), "--max-cases", 1)
    for name in ("clean-1", "clean-2"):
        assert (host.folder / "out" / name / "stdout").read_text() == "1 ['12', 'saved', 'value']\n"
    assert texts(volume) == {"d/count": "1"} and modal.Dict.from_name("seen")["runs"] == 0
    assert listed(host, "--all") == images
    fresh = host.cli(
        "sweep", "--fresh", "--out", "out", "--", *with_sdk(host, program), check=False
    )
    assert fresh.code == 125 and "NotFoundError" in fresh.err


def test_output_that_differs_between_clean_runs_is_not_judged(host):
    program = """
        job = modal.Sandbox.create("true", app=app, image=image)
        job.wait(raise_on_termination=False)
        print(job.object_id)
    """
    result, cases = sweep(host, with_sdk(host, program), "--max-cases", 4)
    assert "changed" not in outcomes(cases).values() and "printed different things" in result.err


def test_a_clean_run_that_fails_stops_the_sweep(host):
    for command, options, cause in [
        (["sh", "-c", "echo broken >&2; exit 3"], [], "exited with 3"),
        (["sleep", "600"], ["--timeout", "200ms"], "did not end in time"),
        (["no-such-program"], [], "cannot run"),
    ]:
        result = host.cli("sweep", "--out", "out", *options, "--", *command, check=False)
        assert result.code == 125 and cause in result.err


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL, None], ids=str)
def test_a_stopped_sweep_and_a_hung_case_leave_nothing_behind(host, stop):
    program = """
        import os, subprocess, time
        try:
            modal.Sandbox.create("true", app=app, image=image).wait()
        except modal.exception.Error:
            modal.Sandbox.create(app=app, image=image)
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            with open("pids", "a") as pids:
                print(os.getpid(), child.pid, file=pids)
            time.sleep(600)
    """
    # The warm interpreter's processes would be no descendants of the sweep.
    command = [sys.executable, with_sdk(host, program)[-1]]
    options = ["--out", "out", "--max-cases", 1, *(["--timeout", "5m"] if stop else [])]
    argv, pids = host.command("sweep", *options, "--", *command), host.write("pids", "")
    with subprocess.Popen(argv, env=host.env, cwd=host.folder) as process:
        started = wait_until(lambda: pids.read_text().split(), "a case to hang")
        [daemon_id] = usage.daemon_ids(host.home)
        if stop:
            process.send_signal(stop)
    assert process.returncode == {signal.SIGINT: 130, signal.SIGKILL: -9, None: 1}[stop]

    def is_clean() -> bool:
        is_running = any(usage.is_running(int(pid)) for pid in started)
        return not (is_running or usage.daemon_ids(host.home) or usage.cgroups(daemon_id))

    assert wait_until(is_clean, "the run to end") if stop == signal.SIGKILL else is_clean()

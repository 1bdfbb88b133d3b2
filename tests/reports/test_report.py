"""`sandlot run --report`, `--fail-on-leak` and the summary."""

import json
import signal
import socket
import subprocess
import sys
import textwrap

import pytest

from support import BUSYBOX
from support.schema import check_report

PREAMBLE = f"""
import functools, modal
app = modal.App.lookup("code-runner", create_if_missing=True)
image = modal.Image.from_registry("{BUSYBOX}")
create = functools.partial(modal.Sandbox.create, app=app, image=image)
"""


def read_report(host):
    report = json.loads((host.folder / "report.json").read_text())
    check_report(report)
    return report


def run_reported(host, program, *options):
    source = PREAMBLE + textwrap.dedent(program)
    result = host.run_python(source, "--report", "report.json", *options, check=False)
    return result, read_report(host)


def test_a_tidy_program_is_on_record_and_has_no_findings(host):
    program = """
        sb = create(name="one", tags={"kind": "test"}, timeout=60, block_network=True)
        sb.filesystem.write_text("", "/tmp/file")
        process = sb.exec("sh", "-c", "echo out; echo err >&2; exit 3")
        process.stdout.read(), process.stderr.read(), process.wait()
        sb.exec("echo", "unwanted", stdout=modal.stream_type.StreamType.DEVNULL).wait()
        sb.terminate()
        create("false").wait()
    """
    result, report = run_reported(host, program, "--fail-on-leak")
    assert result == (0, "", "")
    assert (report["exit_code"], report["findings"]) == (0, [])
    first, second = report["sandboxes"]
    expected = {
        "app": "code-runner",
        "name": "one",
        "tags": {"kind": "test"},
        "timeout_s": 60,
        "block_network": True,
        "termination_reason": "user_terminated",
        "exit_code": 137,
        "injected": False,
    }
    assert expected.items() <= first.items()
    assert first["peak_memory_bytes"] > 0 and first["cpu_seconds"] > 0
    shell, _ = first["execs"]
    assert shell["argv"] == ["sh", "-c", "echo out; echo err >&2; exit 3"]
    assert (shell["exit_code"], shell["stdout_end"], shell["stderr_end"]) == (3, "out\n", "err\n")
    assert shell["waited"] and shell["stdout_read"] and shell["stderr_read"]
    assert (second["termination_reason"], second["main"]["argv"]) == ("failed", ["false"])
    assert json.loads(host.cli("explain", first["id"], "--json").out) == first


def test_each_kind_of_carelessness_is_found_and_summed_up(host):
    with socket.create_server(("127.0.0.1", 0)) as mock:
        port = mock.getsockname()[1]
        program = f"""
            create(name="leaked"), create(name="leaked-too")
            sb = create(name="careless", memory=16, block_network=True)
            sb.exec("echo", "never waited for").stdout.read()
            sb.exec("sh", "-c", "echo unread >&2").wait()
            sb.exec("sh", "-c", "dd if=/dev/zero of=/dev/null bs=40M count=1 2>&-").wait()
            sb.exec("sh", "-c", "nc host.sandlot.internal {port} 2>&-").wait()
            sb.terminate()
        """
        result, report = run_reported(host, program, "--allow-host", port)
    names = {sandbox["id"]: sandbox["name"] for sandbox in report["sandboxes"]}
    found = {(names[it["sandbox_id"]], it["kind"]): it["message"] for it in report["findings"]}
    assert list(found) == [
        ("leaked", "leaked"),
        ("leaked-too", "leaked"),
        ("careless", "blocked_connection"),
        ("careless", "over_memory_request"),
        ("careless", "never_waited"),
        ("careless", "unread_output"),
    ]
    assert f":{port}" in found["careless", "blocked_connection"]
    assert "request of 16 MiB" in found["careless", "over_memory_request"]
    assert "`echo 'never waited for'`" in found["careless", "never_waited"]
    assert "stderr of `sh -c 'echo unread >&2'`." in found["careless", "unread_output"]

    assert (result.code, result.out) == (0, "")
    summary = result.err.splitlines()
    assert len(summary) == 5 and "and 1 more" in summary[0]
    assert [line.split()[1] for line in summary] == list(dict.fromkeys(kind for _, kind in found))


@pytest.mark.slow
def test_a_stand_in_image_is_a_finding(python_host, host):
    program = PREAMBLE + 'modal.Sandbox.create("true", app=app).wait()'
    python_host.run_python(program, "--fresh", "--report", host.folder / "report.json")
    [finding] = read_report(host)["findings"]
    assert finding["kind"] == "stand_in_image" and "python" in finding["message"]


@pytest.mark.parametrize(
    ("program", "own_code", "code"),
    [
        ("create()", 0, 1),
        ("create(); raise SystemExit(7)", 7, 7),
        ("create().terminate()", 0, 0),
    ],
    ids=["leak", "leak and failure", "still terminating"],
)
def test_fail_on_leak_turns_only_a_leaking_success_into_1(host, program, own_code, code):
    slow = host.write("slow.toml", '[[rule]]\ndelay_terminate = "1h"')
    result, report = run_reported(host, program, "--fresh", "--fail-on-leak", "--faults", slow)
    assert (report["exit_code"], result.code) == (own_code, code)
    assert ("--fail-on-leak" in result.err) == (own_code != code)


def test_a_report_holds_only_its_own_run(host):
    ids = [
        [sandbox["id"] for sandbox in run_reported(host, "create('true').wait()")[1]["sandboxes"]]
        for _ in range(2)
    ]
    assert len(ids[0]) == len(ids[1]) == 1 and ids[0] != ids[1]


def test_the_report_is_written_when_the_run_is_signalled(host):
    script = host.write("stuck.py", PREAMBLE + "sb = create(); print(flush=True); sb.wait()")
    command = host.command("run", "--report", "report.json", "--", sys.executable, script)
    with subprocess.Popen(command, env=host.env, cwd=host.folder, stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        run.terminate()
    report = read_report(host)
    assert run.returncode == report["exit_code"] == 128 + signal.SIGTERM
    assert [finding["kind"] for finding in report["findings"]] == ["leaked"]


def test_the_report_is_written_when_the_command_is_missing(host):
    host.cli("run", "--report", "report.json", "--", "no-such-command", check=False)
    assert read_report(host) == {"version": 1, "exit_code": 127, "sandboxes": [], "findings": []}


def test_a_report_that_cannot_be_written_stops_the_run_before_it_starts(host):
    result = host.cli("run", "--report", "missing/report.json", "--", "echo", "ran", check=False)
    assert (result.code, result.out) == (125, "")
    assert "missing/report.json" in result.err


def test_secrets_and_variables_stay_out_of_the_report(host):
    program = """
        modal.Secret.objects.create("key", {"KEY": "named-secret-value"})
        sb = create(secrets=[modal.Secret.from_name("key")], env={"OTHER": "plain-value"})
        sb.exec("sh", "-c", "echo is $KEY; echo named-secret-value >&2").wait()
    """
    result, report = run_reported(host, program)
    assert report["sandboxes"][0]["execs"][0]["stdout_end"].startswith("is ")
    written = json.dumps(report) + result.err
    assert "named-secret-value" not in written and "plain-value" not in written

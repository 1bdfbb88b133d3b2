"""`explain` says why a command hangs, and which one ran out of memory."""

import json
import re
import socket

import modal
import pytest

from support import BUSYBOX, hog, sh, sleeper, wait_until
from support.schema import check_sandbox


def explained(daemon, sb, phrase: str) -> str:
    """The text of `explain`, once it holds the phrase."""

    def text():
        found = daemon.cli("explain", sb.object_id).out
        return phrase in found and found

    return wait_until(text, phrase, timeout=30)


def test_a_prompt_is_shown_while_it_waits_and_after_its_timeout(identity_daemon):
    daemon, sb = identity_daemon, identity_daemon.create()
    sb.exec("sh", "-c", "printf 'Continue? [y/N] '; /bin/head -n 1; true", timeout=60)
    explained(daemon, sb, "waits for stdin")
    daemon.advance("61s")
    text = explained(daemon, sb, "timed out")
    assert "stdout | Continue? [y/N]" in text
    assert re.search(
        r"process \d+ +sh -c .* waits for a child\n +process \d+ +/bin/head -n 1 +waits for stdin",
        text,
    )
    assert "stdin.write_eof()" in text and "longer timeout" not in text


@pytest.mark.parametrize("pty", [False, True])
def test_a_prompt_that_the_lifetime_cuts_off_is_the_advice(daemon, pty):
    sb = daemon.create(timeout=60)
    sb.exec("sh", "-c", "printf 'Name: '; read name", pty=pty)
    explained(daemon, sb, "waits for stdin")
    daemon.advance("61s")
    text = explained(daemon, sb, "cut off")
    assert "stdout | Name:" in text and "waits for input" in text and "timeout= above" not in text


def test_a_command_that_only_takes_long_is_given_more_time(daemon, sb):
    sb.exec("sleep", "600", timeout=60)
    explained(daemon, sb, "sleeps")
    daemon.advance("61s")
    assert "longer timeout" in explained(daemon, sb, "timed out")


def test_a_silent_server_is_named(host):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        daemon = host.serve("--allow-host", port)
        sb = daemon.create()
        sb.exec("wget", "-qO-", f"http://host.sandlot.internal:{port}/")
        text = explained(daemon, sb, "waits for its connection")
    assert re.search(rf"waits for .*:{port} \(host.sandlot.internal\): check that server", text)


def test_a_pipe_that_a_background_child_holds_is_named(daemon, sb):
    sb.exec("sh", "-c", "answer=$(sleep 600 & echo started); echo $answer")
    text = explained(daemon, sb, "reads a pipe that `sleep 600` holds open")
    assert re.search(
        r"waits for a pipe that process (\d+) holds open\n +process \1 +sleep 600", text
    )


def test_a_throttled_command_is_told_from_a_slow_one(daemon):
    sb = daemon.create(cpu=(0.05, 0.05))
    sb.exec("sh", "-c", "while :; do :; done", timeout=60)
    explained(daemon, sb, "held back by the CPU limit")
    daemon.advance("61s")
    text = explained(daemon, sb, "timed out")
    assert "Raise the CPU limit" in text and "longer timeout" not in text


def test_a_stream_that_outlives_its_command_is_a_finding(host):
    program = """
        import modal, os, time
        app = modal.App.lookup("held", create_if_missing=True)
        image = modal.Image.from_registry(os.environ["IMAGE"])
        for script in ("setsid sleep 600 & echo up", "sleep 600 >/dev/null 2>&1 & echo up"):
            sb = modal.Sandbox.create(app=app, image=image)
            sb.exec("sh", "-c", script).wait()
        time.sleep(1)
    """

    report = host.folder / "report.json"
    host.run_python(program, "--report", report, env={"IMAGE": BUSYBOX})
    report = json.loads(report.read_text())
    held = [each["sandbox_id"] for each in report["findings"] if each["kind"] == "stream_held_open"]
    assert held == [report["sandboxes"][0]["id"]]
    text = host.cli("explain", held[0]).out
    assert re.search(r"held its output open\n +process \d+ +sleep 600", text)
    assert "Redirect the output" in text


@pytest.mark.parametrize("script", [f"exec {hog(200)}", f"echo filling; {hog(200)}; sleep 600"])
def test_a_memory_kill_marks_the_guilty_command(daemon, script):
    sb = daemon.create(memory=(64, 64))
    sleeper(sb)
    sh(sb, "true")
    holder = sb.exec("sh", "-c", "kept=$(yes | head -c 4000000); echo; sleep 600; echo $kept")
    next(iter(holder.stdout))
    sb.exec("sh", "-c", script)
    sb.wait(raise_on_termination=False)

    record = daemon.explain(sb)
    check_sandbox(record)
    assert [each["number"] for each in record["execs"] if each["out_of_memory"]] == [4]
    text = daemon.cli("explain", sb.object_id).out
    assert re.search(r"cut off .*dd if=.*\n +this one ran out of memory", text)
    largest = text.partition("Largest processes\n")[2].splitlines()
    assert "exec 4" in largest[0] and re.search(r"MiB +exec 3 +sh -c kept=", largest[1])


def test_a_sidecar_that_dies_is_shown(daemon, sb):

    image = modal.Image.from_registry(BUSYBOX).build(daemon.app())
    sidecar = sb._experimental_sidecars.create(
        "sh", "-c", "echo no config >&2; exit 7", name="db", image=image
    )
    sidecar.wait()
    [record] = daemon.explain(sb)["sidecars"]
    assert (record["name"], record["exit_code"]) == ("db", 7)
    text = explained(daemon, sb, "stderr | no config")
    assert re.search(r"sidecar +exit 7 +\[db\] sh -c", text)
    assert re.search(r"sidecar +- +db +terminated .* 7 +failed", daemon.cli("ps").out)
    assert "no config" in daemon.cli("logs", sb.object_id).out

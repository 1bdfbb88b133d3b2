"""`sandlot logs`, and how commands find a sandbox in another terminal."""

import json
import re
import subprocess
import sys

import modal
import pytest

from support import BUSYBOX, sh, unique, wait_until


def test_all_output_outlives_a_daemon_that_is_killed(host):
    daemon = host.serve()
    sb = daemon.create("sh", "-c", "echo from main; sleep 600", name="worker")
    sh(sb, "seq 5000; echo Traceback >&2; exit 1", check=False)
    sb.filesystem.write_text("private", "/note")
    assert sb.filesystem.read_text("/note") == "private"
    for number in range(2, 60):
        sh(sb, f"echo number {number}")
    running = daemon.cli("logs").out
    daemon.kill()

    first = host.cli("logs", "worker", "--exec", 1)
    assert (first.out.split(), first.err) == ([str(n) for n in range(1, 5001)], "Traceback\n")
    assert host.cli("logs", "--exec", 59).out == "number 59\n"
    everything = host.cli("logs", sb.object_id).out
    assert everything.splitlines()[1:] == running.splitlines()[1:]
    assert re.search(r"from main\n==> exec 1 \(exit 1\): sh -c .*\n1\n2\n", everything)
    assert "private" not in everything
    refused = host.cli("logs", "--exec", 60, check=False)
    assert refused.code == 1 and "59 commands" in refused.err


def test_a_secret_is_masked_even_if_it_is_printed_in_pieces(host):
    daemon = host.serve()
    modal.Secret.objects.create(name := unique(), {"KEY": "hunter2-hunter3"})
    sb = daemon.create(secrets=[modal.Secret.from_name(name)])
    command = sb.exec("sh", "-c", 'seq 9000; printf "is ${KEY%-*}"; read go; echo "-${KEY#*-}."')
    wait_until(lambda: daemon.cli("logs", "--exec", 1).out.endswith("9000\nis "), "the first part")
    command.stdin.write_eof(), command.stdin.drain(), command.wait()
    assert daemon.cli("logs", "--exec", 1).out.endswith("9000\nis ***.\n")
    daemon.stop()
    kept = [path for path in host.home.glob("output*/**/*") if path.is_file()]
    assert kept and not any(b"hunter" in path.read_bytes() for path in kept)


def test_a_named_secret_of_one_command_is_masked_in_later_ones(daemon, sb):
    modal.Secret.objects.create(name := unique(), {"KEY": (value := unique("value"))})
    sh(sb, "echo $KEY >/credentials", secrets=[modal.Secret.from_name(name)])
    assert sh(sb, f"grep {value} /credentials").out == f"{value}\n"
    assert daemon.cli("logs", sb.object_id, "--exec", 2).out == "***\n"
    assert value not in json.dumps(daemon.explain(sb))


def test_only_one_commands_output_is_printed_as_it_is(daemon, sb):
    sh(sb, r"printf '\033[31mred\033[0m \033]0;title\007'")
    assert daemon.cli("logs", sb.object_id, "--exec", 1).out == "\x1b[31mred\x1b[0m \x1b]0;title\a"
    assert daemon.cli("logs", sb.object_id).out.endswith("\nred \\u{1b}]0;title\\u{7}\n")


@pytest.mark.slow
@pytest.mark.parametrize("mebibytes", [16, 60])
def test_a_long_stream_keeps_its_start_and_its_end(host, mebibytes):
    daemon = host.serve()
    length = mebibytes << 20
    sb = daemon.create()
    sb.exec("sh", "-c", f"printf start; yes | head -c {length - 8}; printf end").wait()
    daemon.stop()
    kept = host.cli("logs", "--exec", 1).out
    start, *rest = re.split(r"\n\[sandlot: (\d+) bytes dropped here\]\n", kept)
    assert kept.startswith("starty\n") and kept.endswith("y\nend")
    if mebibytes == 16:
        assert (len(start), rest) == (length, [])
    else:
        dropped, end = rest
        assert len(start) == 8 << 20 <= len(end) < 11 << 20
        assert len(start) + int(dropped) + len(end) == length


def test_follow_prints_until_the_command_ends(daemon, sb):
    command = sb.exec("sh", "-c", "echo before; read go; echo after")
    follow = daemon.host.command("logs", sb.object_id, "--exec", 1, "--follow")
    with subprocess.Popen(follow, env=daemon.env, stdout=subprocess.PIPE, text=True) as follower:
        assert follower.stdout.readline() == "before\n"
        command.stdin.write_eof(), command.stdin.drain()
        assert (follower.stdout.read(), follower.wait()) == ("after\n", 0)


@pytest.mark.slow
def test_the_modal_command_shows_the_output_of_an_earlier_run(host):
    first = host.serve()
    app, sb = first.app(), first.create("sh", "-c", "seq 3000; echo the end")
    sb.wait()
    first.stop()
    second = host.serve()
    task = sb.object_id.replace("sb-", "ta-")
    for command in (("container", "logs", task), ("app", "logs", app.app_id)):
        assert "\n17\n" in (shown := second.modal(*command).out) and "the end" in shown


@pytest.mark.parametrize("options", [[], ["--fresh"]], ids=["plain", "fresh"])
def test_commands_find_a_run_in_another_terminal(host, options):
    program = """
        import modal, sys
        app = modal.App.lookup("elsewhere", create_if_missing=True)
        sb = modal.Sandbox.create(app=app, name="far", image=modal.Image.from_registry(sys.argv[1]))
        sb.exec("sh", "-c", "echo hello; exit 3").wait()
        print(sb.object_id, flush=True)
        sb.wait(raise_on_termination=False)
    """
    command = host.command(
        "run", *options, "--", sys.executable, host.write("p.py", program), BUSYBOX
    )
    with subprocess.Popen(command, env=host.env, stdout=subprocess.PIPE, text=True) as run:
        try:
            sandbox_id = run.stdout.readline().strip()
            assert [each["id"] for each in json.loads(host.cli("ps", "--json").out)] == [sandbox_id]
            assert "exit 3" in host.cli("explain").out
            assert host.cli("logs", "far", "--exec", 1).out == "hello\n"
            host.cli("kill", "far", "--reason", "preempted")
            assert run.wait(timeout=60) == 0
        finally:
            run.terminate()


def test_ps_failed_goes_by_endings_and_by_commands(host):
    daemon = host.serve()
    fine, by_command, by_timeout, by_ending = (daemon.create() for _ in range(4))
    sh(fine, "true")
    with pytest.raises(modal.exception.Error):
        fine.filesystem.read_text("/missing")
    fine.exec("sleep", "600"), fine.terminate(wait=True)
    sh(by_command, "exit 3", check=False)
    by_timeout.exec("sleep", "600", timeout=60), sh(by_timeout, "true"), daemon.advance("61s")
    daemon.cli("kill", by_ending.object_id, "--reason", "preempted")

    failed = json.loads(daemon.cli("ps", "--failed", "--json").out)
    expected = [each.object_id for each in (by_ending, by_timeout, by_command)]
    assert [(each["id"], each["failed"]) for each in failed] == [(id, True) for id in expected]
    assert (daemon.explain(fine)["failed"], daemon.explain(fine)["runtime"]) == (False, "container")
    assert "1 failed command" in daemon.cli("ps", "--failed").out


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completions_name_the_commands_and_their_options(new_host, shell):
    script = new_host(busybox=False).cli("completions", shell).out
    assert "explain" in script and "ignore-limits" in script

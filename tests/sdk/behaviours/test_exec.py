"""Starting commands, and how they end."""

import pytest
from modal.exception import NotFoundError

from support import covers, differs, sdk, sh, wait_until


def runs(sandbox, command_line: str) -> bool:
    return command_line in sh(sandbox, "ps -o args").out.splitlines()


@covers("Sandbox.exec", "ContainerProcess.wait", "ContainerProcess.returncode", evidence="tested")
@pytest.mark.parametrize(
    ("script", "code"),
    [("true", 0), ("exit 255", 255), ("kill -TERM $$", 143), ("kill -9 $$", 137)],
)
def test_wait_gives_the_exit_code_or_128_plus_the_signal(sb, script, code):
    process = sb.exec("sh", "-c", script)
    assert process.wait() == process.returncode == code


@covers("ContainerProcess.poll", evidence="tested")
def test_poll_is_none_until_the_command_ends(sb):
    process = sb.exec("cat")
    assert process.poll() is None
    process.stdin.write_eof()
    process.stdin.drain()
    assert wait_until(lambda: process.poll() == 0)


def test_arguments_arrive_as_given(sb):
    words = ["", "two words", "$HOME", "*", "'\"", "new\nline", "ünï😀", "--", "x" * 60000]
    assert sb.exec("printf", "%s|", *words).stdout.read() == "|".join([*words, ""])


@covers("Sandbox.exec", evidence="reported")
@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("nope", 'error finding executable "nope" in PATH ['),
        ("/nope", "failed to load /nope"),
        ("/etc/passwd", "/etc/passwd"),
    ],
)
def test_a_program_that_cannot_run_gives_128(sb, program, message):
    process = sb.exec(program)
    assert process.wait() == 128
    assert message in process.stderr.read()


@covers("Sandbox.exec(workdir=)", evidence="reported")
def test_a_missing_workdir_gives_128(create):
    sb = create(workdir="/work")
    assert sh(sb, "pwd; rmdir /work", workdir="/etc").out == "/etc\n"
    for options in ({"workdir": "/nowhere"}, {}):
        code, _, err = sh(sb, "true", check=False, **options)
        assert code == 128
        assert "failed to find initial working directory" in err


@covers("Sandbox.exec(timeout=)", evidence="sdk reported unknown")
def test_a_timeout_kills_the_process_group_and_keeps_the_rest(daemon, create):
    sb = create(timeout=3600)
    script = "echo kept > /tmp/file; setsid sleep 601 & sleep 602 & echo early; sleep 603"
    process = sb.exec("sh", "-c", script, timeout=500)
    wait_until(lambda: all(runs(sb, f"sleep {seconds}") for seconds in (601, 602, 603)))
    daemon.advance("501s")

    assert (process.stdout.read(), process.wait()) == ("early\n", 137)
    wait_until(lambda: not runs(sb, "sleep 602") and not runs(sb, "sleep 603"))
    assert runs(sb, "sleep 601")
    assert sh(sb, "cat /tmp/file").out == "kept\n"


def test_a_timeout_that_really_passes_ends_the_stream_and_the_wait(sb):
    process = sb.exec("sleep", "600", timeout=1)
    assert process.stdout.read() == ""
    # The SDK's own clock gives -1, and the server's kill 137. As on Modal, either may come first.
    assert process.wait() in (-1, 137)
    wait_until(lambda: not runs(sb, "sleep 600"))


def test_a_timeout_of_zero_is_no_limit(sb):
    assert sh(sb, "sleep 0.3; echo done", timeout=0).out == "done\n"


@covers("Sandbox.exec", evidence="reported unknown")
@differs("stream_ends_with_command")
def test_a_daemon_outlives_its_exec_and_keeps_the_stream_open(sb):
    sh(sb, "mkfifo /tmp/go")
    process = sb.exec("sh", "-c", "(cat /tmp/go; echo late) & echo early")
    assert process.wait() == 0
    sh(sb, "echo on > /tmp/go")
    assert process.stdout.read() == "early\non\nlate\n"


def test_one_exec_can_kill_another(sb):
    process = sb.exec("sh", "-c", "echo $$; exec sleep 600", bufsize=1)
    sh(sb, f"kill {next(iter(process.stdout))}")
    assert process.wait() == 143


def test_many_execs_run_at_once_and_keep_their_streams_apart(sb):
    processes = [sb.exec("sh", "-c", f"read word; echo $word; exit {n}") for n in range(40)]
    for n, process in reversed(list(enumerate(processes))):
        process.stdin.write(f"word-{n}\n")
        process.stdin.drain()
    results = [(process.stdout.read(), process.wait()) for process in processes]
    assert results == [(f"word-{n}\n", n) for n in range(40)]


@sdk(since="1.7")
@covers("Sandbox.processes.get", "ContainerProcess.object_id", evidence="sdk")
def test_another_handle_picks_a_process_up_where_it_was_left(api, sb):
    first = sb.exec("cat")
    first.stdin.write("one ")
    first.stdin.drain()

    processes = api.Sandbox.from_id(sb.object_id).processes
    second = processes.get(first.object_id)
    second.stdin.write("two")
    second.stdin.write_eof()
    second.stdin.drain()
    assert second.wait() == 0
    assert processes.get(first.object_id).stdout.read() == "one two"
    with pytest.raises(NotFoundError):
        processes.get("ex-unknown")

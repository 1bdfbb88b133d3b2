"""The input, output and terminal of a command."""

import random

import pytest
from modal.stream_type import StreamType

from support import covers, sh, wait_until


@covers("ContainerProcess.stdin", "ContainerProcess.stdout", evidence="tested sdk")
@covers("ContainerProcess.stderr", "Sandbox.exec(bufsize=)", evidence="tested")
def test_output_streams_as_it_comes_while_stdin_stays_open(sb):
    process = sb.exec("sh", "-c", "while read x; do echo out $x; echo err $x >&2; done", bufsize=1)
    out, err = iter(process.stdout), iter(process.stderr)
    for word in ("one", "two"):
        process.stdin.write(f"{word}\n")
        process.stdin.drain()
        assert (next(out), next(err)) == (f"out {word}\n", f"err {word}\n")
    process.stdin.write_eof()
    process.stdin.drain()
    assert (list(out), list(err), process.wait()) == ([], [], 0)


@covers("Sandbox.exec(text=)", evidence="reported")
def test_any_bytes_pass_unchanged_in_both_directions(sb):
    data = random.Random(1).randbytes(3 << 20)
    process = sb.exec("cat", text=False)
    for start in range(0, len(data), 1 << 20):
        process.stdin.write(data[start : start + (1 << 20)])
        process.stdin.drain()
    process.stdin.write_eof()
    process.stdin.drain()
    assert process.stdout.read() == data


def test_text_mode_raises_on_bytes_that_are_not_utf8(sb):
    with pytest.raises(UnicodeDecodeError):
        sb.exec("printf", r"\377\376").stdout.read()


@covers("ContainerProcess.stderr", evidence="docs reported")
def test_output_that_nobody_reads_stalls_nothing_and_is_kept(sb):
    process = sb.exec("sh", "-c", "seq 300000 >&2; echo done")
    assert (process.stdout.read(), process.wait()) == ("done\n", 0)
    assert process.stderr.read() == "".join(f"{n}\n" for n in range(1, 300001))


@covers("Sandbox.exec(stdout=)", "Sandbox.exec(stderr=)", evidence="tested")
def test_devnull_discards_a_large_output(sb):
    script = "head -c 20000000 /dev/zero | tee /dev/stderr"
    process = sb.exec("sh", "-c", script, stdout=StreamType.DEVNULL, stderr=StreamType.DEVNULL)
    assert process.wait() == 0


def test_output_can_go_to_the_callers_stdout(sb, capfd):
    process = sb.exec("echo", "printed here", stdout=StreamType.STDOUT)
    assert process.wait() == 0
    assert wait_until(lambda: "printed here" in capfd.readouterr().out)


def test_a_stream_that_was_iterated_to_its_end_is_empty(sb):
    lines = iter(sb.exec("echo", "once").stdout)
    assert (list(lines), list(lines)) == (["once\n"], [])


@covers("Sandbox.exec(pty=)", evidence="sdk reported")
def test_a_terminal_merges_stderr_into_stdout(sb):
    script = "test -t 0 && test -t 1 && stty size && echo err >&2"
    assert sh(sb, script, pty=True) == (0, "24 80\r\nerr\r\n", "")


def test_a_terminal_is_drained_before_its_stream_ends(sb):
    for _ in range(10):
        assert sh(sb, "seq 3000", pty=True).out.split() == [str(n) for n in range(1, 3001)]


def test_ctrl_c_on_a_terminal_interrupts(sb):
    process = sb.exec("sh", "-c", "echo ready; exec sleep 600", pty=True)
    assert next(iter(process.stdout)).startswith("ready")
    process.stdin.write(b"\x03")
    process.stdin.drain()
    assert process.wait() == 130

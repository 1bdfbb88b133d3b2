"""However a command ends, the answer is a 200 that says how."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support import wait_until
from support.gateway import Gateway

MIB = 1 << 20


def test_a_failing_command_gives_both_streams_and_its_code(gateway, box):
    assert gateway.exec(box, "echo out; echo err >&2; exit 3") == {
        "stdout": "out\n",
        "stderr": "err\n",
        "returncode": 3,
        "timed_out": False,
        "truncated": False,
        "termination_reason": None,
    }


def test_a_list_meets_no_shell(gateway, box):
    assert gateway.exec(box, ["echo", "$HOME; *", "'"])["stdout"] == "$HOME; * '\n"


@pytest.mark.parametrize(
    ("command", "code", "complaint"),
    [("if then (", 2, "syntax error"), (["no-such"], 128, "no-such"), ("kill -TERM $$", 143, "")],
)
def test_a_command_that_goes_wrong_leaves_the_sandbox(gateway, box, command, code, complaint):
    result = gateway.exec(box, command)
    assert (result["returncode"], result["termination_reason"]) == (code, None)
    assert complaint in result["stderr"]
    assert gateway.exec(box, "true")["returncode"] == 0


def test_workdir_env_and_stdin_reach_the_command(gateway, box):
    options = {"workdir": "/tmp", "env": {"WORD": "a b"}, "stdin": "héllo\r\n"}
    assert gateway.exec(box, "pwd; echo $WORD; cat", **options)["stdout"] == "/tmp\na b\nhéllo\r\n"


def test_input_may_be_absent_large_or_unread(gateway, box):
    assert gateway.exec(box, "wc -c")["stdout"] == "0\n"
    assert gateway.exec(box, "wc -c", stdin="x" * 4 * MIB)["stdout"] == f"{4 * MIB}\n"
    assert gateway.exec(box, "true", stdin="x" * 4 * MIB)["returncode"] == 0


def test_a_timeout_kills_the_command_and_keeps_its_output(host):
    daemon = host.serve()
    with ThreadPoolExecutor() as pool, Gateway(daemon) as gateway:
        box = gateway.create(timeout=3600)
        script = "echo so far; touch /tmp/started; sleep 7777"
        pending = pool.submit(gateway.exec, box, script, timeout=600)
        wait_until(lambda: gateway.exec(box, "test -e /tmp/started")["returncode"] == 0)
        daemon.advance("601s")
        result = pending.result()
        assert (result["stdout"], result["returncode"]) == ("so far\n", -1)
        assert (result["timed_out"], result["termination_reason"]) == (True, None)
        wait_until(lambda: "7777" not in gateway.exec(box, "ps")["stdout"])


def test_a_timeout_may_be_a_fraction_of_a_second(gateway, box):
    assert gateway.exec(box, "sleep 1000", timeout=0.05)["timed_out"]


def test_a_memory_limit_ends_the_sandbox(gateway):
    box = gateway.create(memory=[64, 64])
    assert gateway.exec(box, "dd if=/dev/zero of=/dev/null bs=16M count=1")["returncode"] == 0
    result = gateway.exec(box, "echo before; dd if=/dev/zero of=/dev/null bs=256M count=1")
    assert (result["stdout"], result["returncode"]) == ("before\n", 137)
    assert (result["termination_reason"], result["timed_out"]) == ("memory_limit", False)
    assert gateway.ok("status", sandbox_id=box)["termination_reason"] == "memory_limit"


def test_a_plain_memory_number_is_only_a_request(gateway):
    box = gateway.create(memory=64)
    assert gateway.exec(box, "dd if=/dev/zero of=/dev/null bs=128M count=1")["returncode"] == 0


def test_a_cpu_limit_slows_a_command_down(daemon, gateway):
    box = gateway.create(cpu=[0.05, 0.05])
    assert gateway.exec(box, "while :; do :; done", timeout=3)["timed_out"]
    # Unlimited, the loop would take up to 3 s of CPU. Load on the host can only lower this.
    assert 0 < daemon.explain(box)["cpu_seconds"] < 0.5


def test_output_past_a_mebibyte_is_cut_and_flagged(gateway, box):
    whole = gateway.exec(box, f"yes | head -c {MIB}")
    assert (len(whole["stdout"]), whole["truncated"]) == (MIB, False)
    cut = gateway.exec(box, f"yes € | tr -d '\\n' | head -c {2 * MIB} >&2; echo end")
    assert (cut["stdout"], cut["returncode"], cut["truncated"]) == ("end\n", 0, True)
    assert cut["stderr"] == "€" * (MIB // 3)


def test_output_that_is_cut_takes_no_disk(host):
    with Gateway(host.serve("--output-limit", "4MiB")) as gateway:
        result = gateway.exec(gateway.create(), f"head -c {32 * MIB} /dev/zero")
        assert (result["returncode"], result["truncated"]) == (0, True)


def test_bytes_that_are_not_utf8_are_replaced(gateway, box):
    assert gateway.exec(box, r"printf 'a\377\000b\342\202'")["stdout"] == "a\ufffd\0b\ufffd"


def test_a_background_process_neither_holds_the_answer_up_nor_dies(gateway, box):
    wait_for_word = "until test -e /tmp/go; do sleep 0.1; done"
    script = f"({wait_for_word}; echo late && touch /tmp/done) & echo started"
    assert gateway.exec(box, script, timeout=3600)["stdout"] == "started\n"
    done = gateway.exec(box, "touch /tmp/go; until test -e /tmp/done; do sleep 0.1; done")
    assert done["returncode"] == 0


def test_terminating_the_sandbox_answers_a_running_command(gateway, box):
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(gateway.exec, box, "touch /tmp/started; sleep 1000", timeout=3600)
        wait_until(lambda: gateway.exec(box, "test -e /tmp/started")["returncode"] == 0)
        gateway.ok("terminate", sandbox_id=box)
        result = pending.result()
    assert (result["returncode"], result["termination_reason"]) == (137, "user_terminated")

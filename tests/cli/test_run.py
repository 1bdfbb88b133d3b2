"""`sandlot run`: the command's streams, signals and exit code, and what is left afterwards."""

import json
import resource
import signal
import subprocess
import sys

import pytest

from support import processes_with, unique, wait_until
from support.terminal import Terminal

# Starts a sandbox with a process that has left its session and ignores signals. Then it waits.
HOLDER = """
    import sys, modal
    app = modal.App.lookup("holder", create_if_missing=True)
    sb = modal.Sandbox.create(app=app, image=modal.Image.from_registry("test-busybox"))
    script = "trap '' INT TERM HUP; echo up; sleep 600; true"
    process = sb.exec("setsid", "sh", "-c", script, open("word").read())
    next(iter(process.stdout))
    print("holding", flush=True)
    sys.stdin.readline()
"""


@pytest.fixture
def bare(new_host):
    return new_host(busybox=False)


def start(host, *command: object) -> subprocess.Popen:
    return subprocess.Popen(
        host.command("run", "--", *command),
        env=host.env,
        cwd=host.folder,
        text=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )


def test_streams_and_arguments_belong_to_the_command(bare):
    script = 'cat; printf "%s|" "$@"; echo err >&2; exit 7'
    result = bare.cli("run", "--", "sh", "-c", script, "sh", "--help", "", input="in ", check=False)
    assert (result.code, result.out) == (7, "in --help||")
    assert result.err.endswith("err\n")


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--", "sh", "-c", "kill -9 $$"], 137, ""),
        (["--", "no-such-program"], 127, "no-such-program"),
        (["--", "/etc/passwd"], 126, "/etc/passwd"),
        ([], 125, "CMD"),
        (["--no-such-option", "--", "true"], 125, "--no-such-option"),
        (["--disk-limit", "lots", "--", "true"], 125, "such as 64MiB"),
        (["--output-limit", "0", "--", "true"], 125, "above zero"),
        (["--allow-net", "10.0.0.0", "--", "true"], 125, "such as 10.0.0.0/8"),
        (["--allow-host", "70000", "--", "true"], 125, "1 to 65535"),
        (["--pull", "sometimes", "--", "true"], 125, "never"),
        (["--faults", "missing.toml", "--", "true"], 125, "missing.toml"),
        (["--home", "/etc/passwd/home", "--", "true"], 125, "/etc/passwd/home"),
    ],
)
def test_the_exit_code_tells_whose_failure_it_was(bare, arguments, code, message):
    result = bare.cli("run", *arguments, check=False)
    assert (result.code, result.out) == (code, "")
    assert message in result.err


def test_an_option_can_be_a_variable_and_an_empty_one_is_unset(bare):
    assert bare.cli("run", "--", "true", env={"SANDLOT_PIDS_LIMIT": "x"}, check=False).code == 125
    empty = {"SANDLOT_PIDS_LIMIT": "", "SANDLOT_FRESH": "", "SANDLOT_PULL": ""}
    assert bare.cli("run", "--", "true", env=empty).code == 0


def test_each_run_gets_a_new_token_and_keeps_the_users_no_proxy(bare):
    def variables() -> dict[str, str]:
        dump = "import json, os; print(json.dumps(dict(os.environ)))"
        own = {"no_proxy": "example.test", "MODAL_TOKEN_SECRET": "as-the-users-own"}
        return json.loads(bare.cli("run", "--", sys.executable, "-c", dump, env=own).out)

    first, second = variables(), variables()
    assert first["MODAL_SERVER_URL"].startswith("http://127.0.0.1:")
    assert first["SANDLOT_HOME"] == str(bare.home)
    assert {"example.test", "127.0.0.1", "localhost"} <= set(first["no_proxy"].split(","))
    assert len({first["MODAL_TOKEN_SECRET"], second["MODAL_TOKEN_SECRET"], "as-the-users-own"}) == 3
    assert bare.home.stat().st_mode & 0o077 == 0


def test_the_users_modal_profile_does_not_take_calls_elsewhere(bare):
    profile = f"""
        [real]
        active = true
        token_id = "ak-real"
        token_secret = "as-real"
        environment = "production"
        server_url = "{bare.env["MODAL_SERVER_URL"]}"
    """
    script = "import modal; print(modal.App.lookup('a', create_if_missing=True).app_id)"
    env = {"MODAL_CONFIG_PATH": str(bare.write("modal.toml", profile))}
    assert bare.cli("run", "--", sys.executable, "-c", script, env=env).out.startswith("ap-")


def test_the_command_keeps_the_users_limit_on_open_files(new_host):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    host = new_host(busybox=False, wrap=["prlimit", f"--nofile=512:{hard}"])
    assert host.cli("run", "--", "sh", "-c", "ulimit -n").out == "512\n"


@pytest.mark.parametrize("name", ["TERM", "USR1"])
def test_a_signal_is_passed_on_and_the_command_decides(bare, name):
    script = f"trap 'exit 9' {name}; echo ready; while :; do sleep 0.05; done"
    with start(bare, "sh", "-c", script) as sandlot:
        assert sandlot.stdout.readline() == "ready\n"
        sandlot.send_signal(signal.Signals[f"SIG{name}"])
        assert sandlot.wait() == 9


def test_the_command_has_the_terminal_and_gets_ctrl_c_once(bare):
    script = """
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        print("hello", input("name? "))
        print("first", signal.sigwaitinfo([signal.SIGINT]).si_pid)
        print("second", signal.sigtimedwait([signal.SIGINT], 0.5))
    """
    command = bare.command("run", "--", sys.executable, bare.write("ask.py", script))
    with Terminal(command, bare.env, bare.folder) as terminal:
        assert terminal.shows("name?")
        terminal.type("you")
        assert terminal.shows("hello you")
        terminal.press("C-c")
        assert terminal.shows("first 0\nsecond None\n[exit 0]")


@pytest.fixture
def word(host) -> str:
    """An argument of the process that HOLDER starts, and of no other."""
    return host.write("word", unique()).read_text()


@pytest.mark.parametrize(("ending", "code"), [(None, 0), (signal.SIGTERM, 143)])
def test_no_sandbox_process_is_left_when_run_returns(host, word, ending, code):
    with start(host, sys.executable, host.write("holder.py", HOLDER)) as sandlot:
        assert sandlot.stdout.readline() == "holding\n"
        assert processes_with(word)
        sandlot.send_signal(ending) if ending else sandlot.stdin.close()
        assert sandlot.wait() == code
    assert processes_with(word) == []


def test_no_sandbox_process_is_left_after_ctrl_c(host, word):
    command = host.command("run", "--", sys.executable, host.write("holder.py", HOLDER))
    with Terminal(command, host.env, host.folder) as terminal:
        assert terminal.shows("holding") and processes_with(word)
        terminal.press("C-c")
        assert terminal.shows("[exit 130]")
    assert processes_with(word) == []


def test_neither_a_sandbox_process_nor_the_command_is_left_after_sigkill(host, word):
    holder = str(host.write("holder.py", HOLDER))
    with start(host, sys.executable, holder) as sandlot:
        assert sandlot.stdout.readline() == "holding\n"
        assert processes_with(word)
        sandlot.kill()
        assert wait_until(lambda: not processes_with(word) and not processes_with(holder))
    # The next start clears the dead daemon's cgroups.
    host.serve()

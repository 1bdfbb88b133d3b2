"""When the plugin starts a daemon, and what it then changes."""

import os
import signal

import pytest

from support import processes_with, unique, wait_until

pytestmark = pytest.mark.slow

ECHO = """
    def test_echo():
        assert create().exec("echo", "hi").stdout.read() == "hi\\n"
"""


def test_without_the_flag_nothing_changes(suite, monkeypatch):
    monkeypatch.setenv("SANDLOT_BIN", "/never/run")
    result = suite(f"""
        def test_environment():
            assert os.environ["MODAL_SERVER_URL"] == {os.environ["MODAL_SERVER_URL"]!r}
            assert "SANDLOT_GATEWAY_URL" not in os.environ

        def test_fixture(sandlot):
            pass
    """)
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(["*needs a daemon: run pytest with --sandlot*"])
    result.stdout.no_fnmatch_line("sandlot: *")


def test_the_ini_file_turns_it_on_and_gives_options(suite, pytester):
    pytester.makeini("[pytest]\nsandlot = true\nsandlot_options = --max-sandboxes 1")
    source = """
        def test_options():
            create(gpu="T4")
            with pytest.raises(modal.exception.ResourceExhaustedError):
                create()
    """
    suite(source, "--sandlot-options=--ignore-gpu").assert_outcomes(passed=1)


def test_it_wins_over_a_client_that_already_talks_to_another_server(suite, pytester, host):
    # Another daemon plays Modal: the user's profile names it, and it has an app of theirs.
    real = host.serve("--fresh").variables
    host.write(
        "modal.toml",
        f"""
        [work]
        active = true
        server_url = "{real["MODAL_SERVER_URL"]}"
        token_id = "{real["MODAL_TOKEN_ID"]}"
        token_secret = "{real["MODAL_TOKEN_SECRET"]}"
        environment = "production"
        """,
    ).chmod(0o600)
    pytester.makepyfile(
        early=f"""
        import os
        os.environ["MODAL_CONFIG_PATH"] = {str(host.folder / "modal.toml")!r}
        assert os.environ["MODAL_SERVER_URL"] == {real["MODAL_SERVER_URL"]!r}
        del os.environ["MODAL_TOKEN_ID"], os.environ["MODAL_TOKEN_SECRET"]
        import modal
        modal.App.lookup("precious", create_if_missing=True)
        """
    )
    source = """
    def test_private():
        with pytest.raises(modal.exception.NotFoundError):
            modal.App.lookup("precious")
    """
    suite(source + ECHO, "--sandlot", before=("-p", "early")).assert_outcomes(passed=2)


def test_other_kinds_of_credentials_and_a_dotenv_file_do_no_harm(suite, pytester, monkeypatch):
    monkeypatch.setenv("MODAL_ACCESS_TOKEN", "real")
    monkeypatch.setenv("MODAL_OAUTH_CLIENT_ID", "real")
    pytester.makeconftest("import os; os.environ['MODAL_TOKEN_SECRET'] = 'as-real'")
    suite(ECHO, "--sandlot").assert_outcomes(passed=1)


def test_a_tls_context_made_in_a_conftest_trusts_tunnels(suite, pytester):
    pytester.makeconftest("import ssl; CONTEXT = ssl.create_default_context()")
    source = """
        from urllib.request import urlopen
        from conftest import CONTEXT

        def test_tunnel():
            script = "echo hi > /tmp/index.html; httpd -f -p 8000 -h /tmp"
            probe = modal.Probe.with_tcp(8000)
            sb = create("sh", "-c", script, encrypted_ports=[8000], readiness_probe=probe)
            sb.wait_until_ready()
            assert urlopen(sb.tunnels()[8000].url, context=CONTEXT).read() == b"hi\\n"
    """
    suite(source, "--sandlot").assert_outcomes(passed=1)


def test_each_run_starts_empty(suite):
    for _ in range(2):
        source = "def test_new(): modal.Secret.objects.create('once', {'A': '1'})"
        suite(source, "--sandlot").assert_outcomes(passed=1)


def test_each_xdist_worker_has_its_own_daemon(suite, pytester):
    source = """
        def test_alone(sandlot, worker_id):
            print(os.environ["MODAL_SERVER_URL"], file=open(f"{worker_id}.url", "w"))
            create().exec("echo", worker_id).wait()
            assert len(sandlot.records()) == 1
            pytest.fail("on purpose", pytrace=False)
    """
    result = suite(source, "--sandlot", "-p", "xdist.plugin", "-n", "2", "--dist", "each")
    result.assert_outcomes(failed=2)
    assert len({path.read_text() for path in pytester.path.glob("*.url")}) == 2
    for worker in ("gw0", "gw1"):
        result.stdout.fnmatch_lines(["on purpose", "*sandlot explain sb-*", f"*echo {worker}*"])


def test_a_killed_pytest_leaves_no_sandbox(suite):
    word = unique()
    source = f"""
        def test_dies():
            sb = create("sh", "-c", "echo up; sleep 1000; true", {word!r})
            next(iter(sb.stdout))
            os.kill(os.getpid(), {signal.SIGKILL:d})
    """
    assert suite(source, "--sandlot").ret == -signal.SIGKILL
    wait_until(lambda: not processes_with(word), "the sandbox to end")


@pytest.mark.parametrize(
    ("binary", "options", "complaint"),
    [
        ("/no/such/sandlot", "", "cannot run /no/such/sandlot"),
        (None, "--no-such-option", "did not start*--no-such-option"),
        (None, "'unclosed", "No closing quotation"),
    ],
)
def test_no_test_runs_without_its_daemon(suite, monkeypatch, binary, options, complaint):
    if binary:
        monkeypatch.setenv("SANDLOT_BIN", binary)
    result = suite(ECHO, "--sandlot", f"--sandlot-options={options}")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"ERROR: sandlot: *{complaint}*"])

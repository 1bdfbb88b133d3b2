"""The `sandlot` fixture, and what ends with each test."""

import re

from support import BUSYBOX, REPO


def test_the_fixture_injects_faults_and_reads_records(suite):
    source = """
        from datetime import timedelta
        from sandlot import SandlotError

        def test_rule(sandlot):
            tags = {"timeout": 'a "b" \\\\ é😀'}
            sandlot.fault(match={"tags": tags}, terminate="preempted", after=timedelta(minutes=1))
            hit, spared = create(tags=tags), create()
            for sb in (hit, spared):
                sb.exec("true").wait()
            sandlot.advance(61)
            ends = [(one["termination_reason"], one["injected"]) for one in sandlot.records()]
            assert ends == [("preempted", True), (None, False)]

        def test_kill(sandlot):
            sb = create()
            sb.exec("sh", "-c", "exit 3").wait()
            sandlot.kill(sb, "memory_limit")
            assert sb.poll() == 137
            assert sandlot.records() == [sandlot.record(sb.object_id)]
            assert sandlot.record(sb)["execs"][0]["exit_code"] == 3
            assert "memory limit" in sandlot.explain(sb)

        def test_mistakes(sandlot):
            with pytest.raises(SandlotError, match="preempted"):
                sandlot.fault(terminate="oom")
            with pytest.raises(SandlotError, match="sb-none"):
                sandlot.kill("sb-none")

        def test_types_match_the_daemon(sandlot):
            from typing import get_args
            from sandlot import Exec, Reason, Record
            sb = create()
            sb.exec("true").wait()
            record = sandlot.record(sb)
            assert Record.__required_keys__ <= record.keys()
            assert Exec.__required_keys__ <= record["execs"][0].keys()
            for reason in get_args(Reason):
                sandlot.fault(terminate=reason)
    """
    suite(source, "--sandlot").assert_outcomes(passed=4)


def test_faults_and_sandboxes_end_with_their_test(suite, pytester):
    standing = pytester.makefile(".toml", 'rule = [{ call = "snapshot", error = "not_found" }]')
    source = """
        made = {}

        @pytest.fixture(scope="module")
        def shared():
            return create()

        def test_with_the_fixture(sandlot, shared):
            made["left"], made["kept"] = create(), create()
            sandlot.keep(made["kept"])
            sandlot.fault(call="create", error="resource_exhausted")
            with pytest.raises(modal.exception.ResourceExhaustedError):
                create()

        def test_without_it():
            made["also left"] = create()

        def test_afterwards(shared):
            running = {name for name, sb in made.items() if sb.poll() is None}
            assert len(made) == 3 and running == {"kept"}
            assert shared.exec("true").wait() == 0
            with pytest.raises(modal.exception.NotFoundError, match="injected"):
                shared.snapshot_filesystem()
    """
    suite(source, "--sandlot", f"--sandlot-options=--faults {standing}").assert_outcomes(passed=3)


def test_a_failure_explains_the_sandboxes_of_that_test(suite):
    source = """
        @pytest.fixture(scope="module")
        def shared():
            return create(name="of-the-module")

        def test_earlier(shared):
            create(name="of-another-test")

        def test_fails(shared):
            sb = create("dd", "if=/dev/zero", "of=/dev/null", "bs=256M", "count=1", memory=(64, 64))
            sb.wait(raise_on_termination=False)
            assert sb.returncode == 0
    """
    result = suite(source, "--sandlot", "--tb=short")
    result.assert_outcomes(passed=1, failed=1)
    heading = "*- sandlot explain sb-* -*"
    result.stdout.fnmatch_lines([heading, "*of-the-module*", heading, "*memory limit*"])
    result.stdout.no_fnmatch_line("*of-another-test*")


def test_only_the_last_ten_sandboxes_are_explained(suite):
    source = """
        def test_fails():
            for number in range(11):
                create("true", name=f"box-{number}-")
            assert False
    """
    result = suite(source, "--sandlot", "--tb=short")
    result.stdout.fnmatch_lines(["The last 10 of 11 sandboxes:", "*box-1-*", "*box-10-*"])
    result.stdout.no_fnmatch_line("*box-0-*")


def test_the_example_in_the_docs_passes(suite):
    example = re.search(r"```python\n(.*?)```", (REPO / "docs/ci.md").read_text(), re.S)[1]
    suite(example.replace("debian:bookworm", BUSYBOX), "--sandlot").assert_outcomes(passed=2)


def test_a_mock_lasts_for_one_test(suite):
    source = """
        import http.server, threading

        def page():
            return create("wget", "-qO-", "http://api.example.com/").stdout.read()

        def test_mocked(sandlot):
            handler = http.server.SimpleHTTPRequestHandler
            with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
                threading.Thread(target=server.handle_request).start()
                sandlot.mock("*.example.com", server.server_port)
                assert "test_suite.py" in page()

        def test_next(sandlot):
            assert page() == ""
            assert sandlot.records()[0]["connections"][0]["rule"] == "--offline"
    """
    suite(source, "--sandlot", "--sandlot-options=--offline").assert_outcomes(passed=2)


def test_with_keep_a_failed_tests_sandbox_can_be_entered_after_the_run(suite, host):
    source = """
        @pytest.mark.parametrize("word", ["passes", "fails"])
        def test_it(word):
            create().exec("sh", "-c", f"echo {word} | tee /word").wait()
            assert word == "passes"
    """
    assert "pass --sandlot-keep" in suite(source, "--sandlot").stdout.str()
    result = suite(source, "--sandlot", "--sandlot-keep")
    [line] = (line for line in result.outlines if line.startswith("sandlot shell --home"))
    assert host.cli(*line.split()[1:], "--", "cat", "/word").out == "fails\n"
    assert host.cli("logs", "--exec", 1).out == "fails\n"
    assert len(host.cli("ps", "--all").out.splitlines()) == 2

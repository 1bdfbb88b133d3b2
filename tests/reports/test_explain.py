"""`sandlot ps` and `sandlot explain`, and how commands find their daemon."""

import json
import re
import socket

import pytest

from support import sh, unique, wait_until
from support.schema import check_sandbox


def listed(cli, *options):
    return [sandbox["id"] for sandbox in json.loads(cli("ps", "--json", *options).out)]


def test_ps_lists_what_runs_and_with_all_what_has_ended(host):
    daemon = host.serve()
    ended, running = daemon.create("sh", "-c", "exit 3"), daemon.create(name="worker")
    ended.wait()
    sh(running, "true")
    assert listed(daemon.cli) == [running.object_id]
    assert listed(daemon.cli, "--all", "--since", "1h") == [running.object_id, ended.object_id]
    assert listed(daemon.cli, "--all", "--since", "0s") == []
    for sandbox in json.loads(daemon.cli("ps", "--all", "--json").out):
        check_sandbox(sandbox)

    header, *rows = (re.split("  +", line) for line in daemon.cli("ps", "-a").out.splitlines())
    first, second = (dict(zip(header, row, strict=True)) for row in rows)
    assert (first["NAME"], first["STATE"], first["CAUSE"]) == ("worker", "ready", "-")
    assert (second["ID"], second["EXIT"], second["CAUSE"]) == (ended.object_id, "3", "failed")


def test_ps_goes_through_more_than_a_page_of_records(host):
    daemon = host.serve("--faults", host.write("f.toml", '[[rule]]\nterminate = "start_failed"'))
    newest_first = [daemon.create().object_id for _ in range(130)][::-1]
    assert listed(daemon.cli, "--all") == newest_first
    daemon.stop()
    assert listed(host.cli, "--all") == newest_first


def test_explain_shows_a_running_sandbox_up_to_this_moment(daemon):
    name = unique()
    sb = daemon.create(name=name)
    sh(sb, "seq 101 120 >&2; exit 2", check=False)
    sh(sb, "echo 1 failed; exit 1", check=False)
    sb.exec("sleep", "600")
    text = daemon.cli("explain", name).out
    assert text.splitlines()[1] == "The sandbox is running."
    assert re.findall(r"stderr \| (.*)", text) == ["116", "117", "118", "119", "120"]
    assert "stdout | 1 failed" in text
    assert re.search(r"exit 2 +sh -c 'seq 101 120 >&2; exit 2'", text)
    assert re.search(r"running +sleep 600", text)
    wait_until(
        lambda: re.search("over time +[▁-█]{32}", daemon.cli("explain", name).out), "a chart"
    )


def test_explain_names_each_limit_that_was_met(host):
    with socket.create_server(("127.0.0.1", 0)) as mock:
        port = mock.getsockname()[1]
        daemon = host.serve("--pids-limit", 16, "--allow-host", port)
        sb = daemon.create(cpu=(0.1, 0.1), memory=16, block_network=True)
        sh(sb, f"nc host.sandlot.internal {port}", check=False)
    while daemon.explain(sb)["throttled_seconds"] < 0.5:
        sh(sb, "dd if=/dev/zero of=/dev/null bs=40M count=2")
    sh(sb, "for n in $(seq 30); do sleep 600 >&- 2>&- & done", check=False)
    text = daemon.cli("explain", sb.object_id).out
    assert re.search(
        rf"Denied connections\n.*:{port} \(host.sandlot.internal\) +1 attempt +block_network", text
    )
    for advice in ("Request memory=64", "CPU limit of 0.1 cores", "--pids-limit", "an allowlist"):
        assert advice in text.partition("What to change")[2]


def test_nothing_from_a_sandbox_can_steer_the_terminal(daemon):
    sb = daemon.create()
    sh(sb, "echo '\x1b]0;title\x07\x9b2J\u202e' >&2\n# What to change")
    text = daemon.cli("explain", sb.object_id).out
    assert r"stderr | \u{1b}]0;title" in text
    assert all(line.isprintable() for line in text.split("\n")) and "\n# What" not in text


def test_records_outlive_their_daemon(host):
    daemon = host.serve()
    sb = daemon.create()
    sh(sb, "echo trouble >&2; exit 4", check=False)
    daemon.cli("kill", sb.object_id, "--reason", "preempted")
    before = daemon.cli("explain", sb.object_id).out
    assert "preempted (injected)" in before and "stderr | trouble" in before
    daemon.stop()
    # With the variables of the daemon that has gone, with none, and with those of a fresh one.
    for cli in (daemon.cli, host.cli):
        assert cli("explain", sb.object_id).out == before
    assert host.serve("--fresh").cli("explain", sb.object_id).out == before


def test_a_crashed_daemon_is_given_as_the_cause(host):
    crashing, watching = host.serve(), host.serve()
    sb = crashing.create()
    assert listed(watching.cli) == [sb.object_id]
    crashing.kill()
    assert "its daemon died" in watching.explain(sb)["cause"]
    assert listed(watching.cli) == []
    host.serve()  # A new daemon clears up after a dead one.


def test_a_home_that_was_never_used_is_not_made(new_host):
    host = new_host(busybox=False)
    assert listed(host.cli, "--all") == []
    result = host.cli("explain", "sb-unknown", check=False)
    assert result.code == 1 and "no record of sb-unknown" in result.err
    assert not host.home.exists()


def test_commands_find_the_homes_serve_and_never_call_another_server(host):
    daemon = host.serve("--fresh")
    sb = daemon.create()
    with socket.create_server(("127.0.0.1", 0)) as other:
        url = f"http://127.0.0.1:{other.getsockname()[1]}"
        profile = {"MODAL_SERVER_URL": url, "MODAL_TOKEN_SECRET": "as-someone-elses"}
        assert sb.object_id in host.cli("ps", env=profile).out
        host.cli("clock", "advance", "5m", env=profile)
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()
    assert sb.poll() == 124


def test_an_explicit_home_wins_over_the_variables(daemon, sb, host):
    assert listed(daemon.cli, "--home", host.home) == []


def test_commands_that_need_a_daemon_say_how_to_get_one(host):
    daemon = host.serve()
    intruder = daemon.variables | {"MODAL_TOKEN_SECRET": "as-wrong"}
    assert "another token" in host.cli("fault", "clear", env=intruder, check=False).err
    daemon.stop()
    for cli in (daemon.cli, host.cli):
        result = cli("clock", "advance", "1s", check=False)
        assert result.code == 1 and "sandlot serve" in result.err

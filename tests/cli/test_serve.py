"""`sandlot serve` and `sandlot env`, and what a home keeps."""

import json
import socket

import modal
import pytest
from modal.exception import NotFoundError

from support import run, sh, unique


def test_env_prints_the_daemons_variables_for_a_shell_and_as_json(new_host, tmp_path):
    host = new_host(busybox=False, home=tmp_path / "it's a $home")
    daemon = host.serve()
    assert json.loads(host.cli("env", "--json").out) == daemon.variables

    script = 'eval "$("$@")"; echo "$MODAL_SERVER_URL $SANDLOT_HOME"'
    shell = run(["sh", "-c", script, "sh", *host.command("env")], env=host.env)
    assert shell.out == f"{daemon.url} {host.home}\n"


def test_env_fails_unless_a_daemon_runs(new_host):
    host = new_host(busybox=False)
    outcomes = [host.cli("env", check=False)]
    host.serve().stop()
    outcomes.append(host.cli("env", check=False))
    host.serve().kill()
    outcomes.append(host.cli("env", check=False))
    for code, out, err in outcomes:
        assert (code, out) == (1, "")
        assert "sandlot serve" in err
    assert host.serve().url in host.cli("env").out


def test_a_port_in_use_is_named_with_the_fix(new_host):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        code, _, err = new_host(busybox=False).cli("serve", "--listen", address, check=False)
    assert code == 1
    assert address in err and "--listen" in err


def test_apps_and_secrets_outlive_the_daemon_unless_it_is_fresh(host):
    first = host.serve()
    app_id = modal.App.lookup("kept", create_if_missing=True).app_id
    modal.Secret.objects.create("kept", {"A": "value"})
    first.stop()

    fresh = host.serve("--fresh")
    assert modal.Secret.objects.list() == []
    with pytest.raises(NotFoundError):
        modal.App.lookup("kept")
    modal.Secret.objects.create("dropped", {"A": "value"})
    fresh.stop()

    again = host.serve()
    assert modal.App.lookup("kept").app_id == app_id
    assert [secret.name for secret in modal.Secret.objects.list()] == ["kept"]
    assert sh(again.create(secrets=[modal.Secret.from_name("kept")]), "echo $A").out == "value\n"


def test_two_daemons_on_one_home_do_not_disturb_each_other(host):
    daemon = host.serve()
    app = modal.App.lookup("shared", create_if_missing=True)
    sb = daemon.create(app=app, name="worker")
    other = """
        import modal
        app = modal.App.lookup("shared")
        print(list(modal.Sandbox.list(app_id=app.app_id)))
        image = modal.Image.from_registry("test-busybox")
        sb = modal.Sandbox.create("echo", "own", app=app, image=image, name="worker")
        print(sb.stdout.read())
    """
    assert host.run_python(other).out == "[]\nown\n\n"
    assert sh(sb, "echo alive").out == "alive\n"
    assert [each.object_id for each in modal.Sandbox.list(app_id=app.app_id)] == [sb.object_id]


def test_a_secrets_value_is_written_to_no_log_record_or_error(host):
    daemon = host.serve(env={"SANDLOT_LOG": "sandlot=trace"})
    named, inline, invalid = unique("named"), unique("inline"), unique("invalid")
    modal.Secret.objects.create("key", {"NAMED": named})
    sb = daemon.create(secrets=[modal.Secret.from_name("key")], env={"INLINE": inline})
    sh(sb, f"echo $NAMED >&2; echo {named}; exit 1", check=False, env={"OF_EXEC": inline})
    with pytest.raises(modal.exception.InvalidError, match="BAD") as refusal:
        daemon.create(env={"BAD": f"{invalid}\0"})
    sb.terminate(wait=True)

    explained = daemon.cli("explain", sb.object_id).out
    assert "exit 1" in explained
    written = explained + daemon.cli("explain", sb.object_id, "--json").out
    written += daemon.log() + str(refusal.value)
    assert [value for value in (named, inline, invalid) if value in written] == []
    daemon.stop()
    assert not any(inline.encode() in path.read_bytes() for path in host.home.glob("state.db*"))

"""The `modal` command."""

import json
import sys

import modal
import pytest

from support import BUSYBOX, SDK_VERSION, covers, sdk, sh, unique, wait_until
from support.terminal import Terminal

YES = ["--yes"] if SDK_VERSION >= (1, 4) else []


def table(daemon, *command: str) -> list[list[object]]:
    """The rows of a listing. Its column names differ between versions."""
    return [list(row.values()) for row in json.loads(daemon.modal(*command, "--json").out)]


def task_id(sandbox) -> str:
    return sh(sandbox, "printf $MODAL_TASK_ID").out


def shell(daemon, *arguments: str) -> Terminal:
    command = [sys.executable, "-m", "modal", "shell", *arguments]
    return Terminal(command, daemon.env, daemon.host.folder)


@covers("modal app list", "modal app stop", evidence="sdk")
def test_apps_are_listed_and_stopping_one_ends_its_sandboxes(daemon, sb):
    app = daemon.app()
    assert [app.app_id, app.name, "deployed", "1"] in [
        row[:4] for row in table(daemon, "app", "list")
    ]
    daemon.modal("app", "stop", *YES, app.name)
    sb.wait(raise_on_termination=False)
    assert sb.returncode == 137
    assert [app.app_id, app.name, "stopped"] in [row[:3] for row in table(daemon, "app", "list")]


@sdk(since="1.4")
@covers("modal app logs", "modal container logs", evidence="sdk")
def test_logs_are_shown_for_an_app_and_for_one_container(daemon):
    # A build logs to the app that first asks for the image.
    modal.Image.from_registry(BUSYBOX).build(modal.App.lookup(unique(), create_if_missing=True))
    daemon.create("echo", "from the first").wait()
    second = daemon.create("sh", "-c", "echo from the second; sleep 600")
    next(iter(second.stdout))
    assert daemon.modal("app", "logs", daemon.app().name).out == "from the first\nfrom the second\n"
    for reference in (second.object_id, task_id(second)):
        assert daemon.modal("container", "logs", reference).out == "from the second\n"


@sdk(since="1.4")
@covers("modal container exec", evidence="sdk")
def test_a_command_runs_in_a_container(daemon, sb):
    daemon.modal("container", "exec", "--no-pty", task_id(sb), "--", "touch", "/tmp/entered")
    assert sh(sb, "ls /tmp").out == "entered\n"


@sdk(before="1.4")
def test_the_exec_call_of_the_oldest_command_is_refused_by_name(daemon, sb):
    code, _, err = daemon.modal("container", "exec", "--no-pty", task_id(sb), "true", check=False)
    assert code == 1 and "ContainerExec" in err


@covers("modal container list", "modal container stop", evidence="sdk")
def test_a_container_is_listed_and_stopped(daemon, sb):
    task, app = task_id(sb), daemon.app()
    assert [task, app.app_id, app.name] in [row[:3] for row in table(daemon, "container", "list")]
    daemon.modal("container", "stop", *YES, task)
    sb.wait(raise_on_termination=False)
    assert sb.returncode == 137


@covers("modal secret create", "modal secret list", "modal secret delete", evidence="sdk")
def test_a_secret_is_created_replaced_listed_and_deleted(daemon, sb):
    name = unique("secret")
    daemon.modal("secret", "create", name, "A=first", "B=first")
    daemon.modal("secret", "create", "--force", name, "A=second")
    assert sh(sb, "echo $A $B", secrets=[modal.Secret.from_name(name)]).out == "second\n"
    assert name in [row[0] for row in table(daemon, "secret", "list")]
    daemon.modal("secret", "delete", "--yes", name)
    assert name not in [secret.name for secret in modal.Secret.objects.list()]


@covers("modal shell", "ContainerProcess.attach", evidence="sdk")
def test_a_new_shell_takes_typing_and_ctrl_c_and_ends_its_sandbox(daemon):
    # The command always starts bash.
    bash = "printf '#!/bin/sh\\nexec sh \"$@\"\\n' > /bin/bash && chmod +x /bin/bash"
    image = modal.Image.from_registry(BUSYBOX).run_commands(bash).build(daemon.app())
    with shell(daemon, image.object_id) as terminal:
        assert terminal.shows("/ #")
        terminal.type("stty size; echo id=$MODAL_SANDBOX_ID=$((6 * 7))")
        assert terminal.shows("=42") and terminal.shows("50 120")
        sb = modal.Sandbox.from_id(terminal.screen().rsplit("id=", 1)[1].split("=")[0])

        terminal.type("sleep 600")
        wait_until(lambda: "\nsleep 600\n" in sh(sb, "ps -o args").out)
        terminal.press("C-c")
        assert terminal.shows("^C")
        terminal.type("echo status $?")
        assert terminal.shows("status 130")

        terminal.type("exit")
        assert terminal.shows("[exit 0]")
    sb.wait(raise_on_termination=False)
    assert sb.returncode == 137


@sdk(since="1.4")
@pytest.mark.parametrize("by", [lambda sb: sb.object_id, task_id], ids=["sandbox", "container"])
def test_a_shell_in_a_running_sandbox_leaves_it_running(daemon, sb, by):
    with shell(daemon, by(sb), "--cmd", "sh") as terminal:
        assert terminal.shows("/ #")
        terminal.type("echo typed > /tmp/file; exit 3")
        assert terminal.shows("[exit ")
    assert sh(sb, "cat /tmp/file").out == "typed\n"
    if SDK_VERSION >= (1, 7):
        assert 3 in [event.exit_code for event in sb.events.fetch()]

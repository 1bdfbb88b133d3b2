"""A build step is a container like any other: it has limits, a record and a line in `ps`."""

import json
import subprocess
import sys

import modal
import pytest

from support import BUSYBOX, processes_with, unique, wait_until
from support.images import output, uncached

FORK = "for n in $(seq {0}); do sleep 600 & done; touch /done"
FILL = "head -c 20000000 /dev/zero > /large"


def steps(cli) -> list[dict]:
    return [each for each in json.loads(cli("ps", "--json").out) if each["role"] == "build_step"]


def test_the_flags_and_rules_for_sandboxes_do_not_break_an_ordinary_build(host):
    rules = host.write("f.toml", "[[rule]]\nterminate='preempted'\ntimes=1")
    flags = ["--pids-limit", 16, "--disk-limit", "8MiB", "--output-limit", "1MiB"]
    daemon = host.serve(*flags, "--max-sandboxes", 1, "--faults", rules)
    image = uncached().run_commands(FORK.format(40), FILL, "seq 400000").build(daemon.app())
    assert daemon.cli("fault", "list").out.splitlines()[1].startswith("0 ")
    daemon.cli("fault", "clear")
    occupier = daemon.create()
    image = image.run_commands("echo built > /last").build(daemon.app())
    assert [each.object_id for each in modal.Sandbox.list()] == [occupier.object_id]
    occupier.terminate(wait=True)
    assert output(daemon, image, "ls /done /large /last").split() == ["/done", "/large", "/last"]


@pytest.mark.slow
def test_every_step_has_the_default_bound_on_processes(daemon):
    with pytest.raises(modal.exception.Error, match="limit on processes"):
        uncached().run_commands(FORK.format(4200)).build(daemon.app())


def test_a_report_has_no_steps(host):
    program = f"""
        import modal
        image = modal.Image.from_registry({BUSYBOX!r}).run_commands("true")
        app = modal.App.lookup("built", create_if_missing=True)
        modal.Sandbox.create("true", app=app, image=image).wait()
    """
    host.run_python(program, "--report", report := host.folder / "report.json")
    assert [each["role"] for each in json.loads(report.read_text())["sandboxes"]] == ["user"]
    assert len(json.loads(host.cli("ps", "--all", "--json").out)) == 1


@pytest.mark.slow
def test_a_step_shows_in_ps_and_ends_soon_after_its_client(host):
    daemon, word = host.serve().use(), unique()
    modal.Secret.objects.create("key", {"KEY": "hunter2"})
    program = f"""
        import modal
        step, secrets = "echo $KEY; sh -c 'sleep 600; :' {word}", [modal.Secret.from_name("key")]
        image = modal.Image.from_registry({BUSYBOX!r}).run_commands(step, secrets=secrets)
        image.build(modal.App.lookup("built", create_if_missing=True))
    """
    with subprocess.Popen([sys.executable, host.write("p.py", program)], env=daemon.env) as client:
        try:
            wait_until(lambda: processes_with(word), "the step to start")
            [step] = steps(daemon.cli)
            assert step["app"] == "built" and "(build) echo $KEY" in daemon.cli("ps").out
            assert daemon.cli("logs", step["id"]).out.endswith("\n***\n")
            assert list(modal.Sandbox.list()) == []
        finally:
            client.kill()
    wait_until(lambda: not steps(daemon.cli), "the step to end", timeout=60)
    assert not processes_with(word)
    assert "nobody waited" in daemon.explain(step["id"])["cause"]

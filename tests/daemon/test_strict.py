"""What is reported to go otherwise on Modal: a finding here, and under `--strict` as there."""

import json

import modal
import pytest
from modal.exception import InvalidError

from support import BUSYBOX, Host, sh
from support.daemon import lent
from support.images import from_registry

SHOW = "echo $PYTHONPATH $PYTHONHASHSEED $OMP_NUM_THREADS $ORT_INTRA_OP_NUM_THREADS"
OWN = {"PYTHONPATH": "/own", "PYTHONHASHSEED": "7", "OMP_NUM_THREADS": "9"}


@pytest.fixture(scope="module")
def shared_strict():
    with Host() as host:
        yield host.serve("--strict")


@pytest.fixture
def strict(shared_strict):
    with lent(shared_strict) as daemon:
        yield daemon


def test_modals_variables_win_over_the_images_but_not_over_env(strict):
    assert sh(strict.create(), SHOW).out == "/pkg/:/root/ 0 1 1\n"
    assert sh(strict.create(image=from_registry().env(OWN)), SHOW).out == "/pkg/:/root/ 0 1 1\n"
    assert sh(strict.create(env=OWN), SHOW).out == "/own 7 9 1\n"


def test_a_read_returns_when_the_command_exits_and_the_child_runs_on(strict):
    sb = strict.create()
    child = "(while [ ! -e /go ]; do sleep 0.05; done; seq 100000; touch /went) &"
    assert sh(sb, f"{child} seq 50000").out.split() == [str(n) for n in range(1, 50001)]
    sh(sb, "touch /go; until [ -e /went ]; do sleep 0.05; done")


def test_only_a_deployed_app_has_named_sandboxes(strict):
    strict.create(name="fine")
    with modal.App().run() as app:
        strict.create(app=app)
        with pytest.raises(InvalidError, match="only a deployed app"):
            strict.create(app=app, name="refused")


@pytest.mark.slow
def test_by_default_each_passes_with_a_finding(host):
    program = f"""
        import modal
        base = modal.Image.from_registry({BUSYBOX!r})
        app = modal.App.lookup("lenient", create_if_missing=True)
        def run(script, **options):
            sb = modal.Sandbox.create(**dict(app=app, image=base) | options)
            print(sb.exec("sh", "-c", script).stdout.read().strip())
        run({SHOW!r}, name="plain")
        run({SHOW!r}, image=base.env({OWN!r}), env={OWN!r})
        run({SHOW!r}, image=base.env({OWN!r}))
        run("(sleep 2; echo late) & printf early-")
        with modal.App().run() as ephemeral:
            run("echo named", app=ephemeral, name="worker")
    """
    result = host.run_python(program, "--report", path := host.folder / "report.json")
    assert result.out.splitlines() == [
        "/pkg/:/root/ 1 1",
        *["/own 7 9 1"] * 2,
        "early-late",
        "named",
    ]
    report = json.loads(path.read_text())
    found = {
        it["sandbox_id"]: it["message"]
        for it in report["findings"]
        if it["kind"] == "differs_on_modal"
    }
    plain, given, *differing = (found.get(each["id"]) for each in report["sandboxes"])
    assert (plain, given) == (None, None)
    for message, phrase in zip(
        differing, ["win over the image's", "ends when", "deployed app"], strict=True
    ):
        assert phrase in message

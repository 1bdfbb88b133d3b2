"""Fault rules: loading them, what they match, and the calls and streams that they break."""

import modal
import pytest

from support import BUSYBOX, REPO, sh, unique, wait_until
from support.cookbook import SAMPLE_RULES

EXAMPLES = REPO / "examples/faults"
NUMBERS = "".join(f"{number + 1}\n" for number in range(20000))


def fired(daemon) -> list[int]:
    return [int(line.split()[0]) for line in daemon.cli("fault", "list").out.splitlines()[1:]]


def test_rules_are_added_listed_and_cleared(daemon):
    files = [*sorted(EXAMPLES.glob("*.toml")), daemon.host.write("sample.toml", SAMPLE_RULES)]
    for file in files:
        daemon.cli("fault", "load", file)
    assert fired(daemon) == [0] * sum(file.read_text().count("[[rule]]") for file in files)
    assert 'on_command = "pytest *"' in daemon.cli("fault", "list").out
    daemon.cli("fault", "clear")
    assert daemon.cli("fault", "list").out == ""


@pytest.mark.parametrize(
    ("contents", "complaint"),
    [
        (b'[[rule]]\ndelay_start = "1s"\n[[rule]]\nterminate = "oom"\n', "line 4: unknown variant"),
        (b"\xff\xfe[\0", "UTF-8"),
        (b"#" * (2 << 20), "1 MiB"),
    ],
    ids=["value", "encoding", "size"],
)
def test_a_bad_file_loads_nothing_and_is_named(daemon, contents, complaint):
    result = daemon.cli("fault", "load", daemon.host.write("bad.toml", contents), check=False)
    assert result.code == 1 and "bad.toml" in result.err and complaint in result.err
    assert fired(daemon) == []


def test_a_daemon_holds_a_bounded_number_of_rules(daemon, load):
    load(*['delay_start = "1s"'] * 10_000)
    result = daemon.cli("fault", "load", EXAMPLES / "preemption.toml", check=False)
    assert result.code == 1 and "at most 10000" in result.err
    assert len(fired(daemon)) == 10_000


def test_a_rule_touches_only_what_it_matches(daemon, load):
    load(
        'match = { app = "test-*", name = "worker-?", tags = { kind = "flaky" } }\n'
        'terminate = "preempted"\nafter = "1m"'
    )
    other_app = modal.App.lookup(unique("other"), create_if_missing=True)
    sandboxes = [
        daemon.create(name="worker-1", tags={"kind": "flaky"}),
        daemon.create(name="worker-2", tags={"kind": "sound"}),
        daemon.create(name="worker-10", tags={"kind": "flaky"}),
        daemon.create(tags={"kind": "flaky"}),
        daemon.create(name="worker-1", tags={"kind": "flaky"}, app=other_app),
    ]
    daemon.advance("1m")
    assert [sb.poll() for sb in sandboxes] == [137, None, None, None, None]


@pytest.mark.parametrize("trigger", ["at_exec = 2", 'on_command = "echo *.py"'])
def test_a_command_triggers_an_ending_and_file_calls_do_not(daemon, load, trigger):
    load(f'terminate = "spend_limit"\n{trigger}')
    sb = daemon.create()
    sb.filesystem.write_text("", "/tmp/a.py")
    assert sh(sb, "echo first").out == "first\n"
    with pytest.raises(modal.exception.ConflictError, match="spend limit"):
        sb.exec("echo", "/tmp/a.py").wait()
    assert [each["stdout_end"] for each in daemon.explain(sb)["execs"]] == ["first\n", ""]


def test_imposed_limits_are_real_and_marked(daemon, load):
    load('limits = { memory = "64MiB", cpu = 0.1, timeout = "10m" }')
    sb = daemon.create(timeout=3600, memory=(256, 512))
    assert sh(sb, "head -n 1 /proc/meminfo").out.split()[1] == "65536"
    sb.exec("sh", "-c", "while :; do :; done")
    wait_until(lambda: daemon.explain(sb)["throttled_seconds"], "throttling")
    daemon.advance("10m")
    account = daemon.explain(sb)
    assert (account["termination_reason"], account["injected"]) == ("timeout", True)
    assert account["throttled_seconds"] > 0 and len(account["faults"]) == 3


CALLS = {
    "create": lambda daemon, sb: daemon.create(),
    "exec": lambda daemon, sb: sb.exec("true"),
    "wait": lambda daemon, sb: sb.exec("true").wait(),
    "terminate": lambda daemon, sb: sb.terminate(),
    "filesystem": lambda daemon, sb: sb.filesystem.read_text("/etc/passwd"),
    "image_build": lambda daemon, sb: modal.Image.from_registry(BUSYBOX).build(daemon.app()),
    "snapshot": lambda daemon, sb: sb.snapshot_filesystem(),
    "volume": lambda daemon, sb: modal.Volume.objects.create(unique()),
    "dict": lambda daemon, sb: modal.Dict.objects.create(unique()),
    "queue": lambda daemon, sb: modal.Queue.objects.create(unique()),
}


@pytest.mark.parametrize("call", CALLS)
def test_each_operation_fails_as_often_as_its_rule_says(daemon, load, call):
    sb = daemon.create()
    load(f'call = "{call}"\nerror = "data_loss"\ntimes = 2')
    for _ in range(2):
        with pytest.raises(modal.exception.Error) as raised:
            CALLS[call](daemon, sb)
        assert "(injected)" in f"{raised.value} {raised.value.__context__}"
    CALLS[call](daemon, sb)
    assert fired(daemon) == [2]


def test_the_sdk_retries_past_a_passing_outage_and_the_record_tells(daemon, load):
    load(*(f'call = "{call}"\nerror = "unavailable"\ntimes = 2' for call in ("create", "exec")))
    sb = daemon.create()
    assert sh(sb, "echo once >>/tmp/log; cat /tmp/log").out == "once\n"
    assert fired(daemon) == [2, 2]
    account = daemon.explain(sb)
    assert "exec" in account["faults"][0] and len(account["execs"]) == 1


@pytest.mark.parametrize("backend", ["0", "1"], ids=["v1", "v2"])
@pytest.mark.slow
def test_dropped_streams_resume_without_loss(daemon, load, backend, monkeypatch):
    monkeypatch.setenv("MODAL_SANDBOX_V2", backend)
    load('drop_stream_after = "16KiB"')
    # Three bytes each, so that drops fall inside characters.
    script = "seq 20000; seq 20000 | sed 's/.*/€/' | tr -d '\\n' >&2"
    assert sh(daemon.create(), script) == (0, NUMBERS, "€" * 20000)
    main = daemon.create("sh", "-c", script)
    assert (main.stdout.read(), main.stderr.read()) == (NUMBERS, "€" * 20000)
    assert fired(daemon) == [2 * (len(NUMBERS) // 16384 + 60000 // 16384)]


def test_a_short_stream_does_not_use_up_a_rule(daemon, load):
    load('drop_stream_after = "1KiB"\ntimes = 1')
    sb = daemon.create()
    sh(sb, "echo short")
    assert (fired(daemon), daemon.explain(sb)["faults"]) == ([0], [])
    assert sh(sb, "seq 20000").out == NUMBERS
    assert (fired(daemon), daemon.explain(sb)["faults"]) == ([1], ["a stream of output dropped"])


@pytest.mark.slow
def test_one_seed_gives_the_same_faults_twice_and_another_gives_others(host):
    job = f"""
        import modal
        app = modal.App.lookup("seeded", create_if_missing=True)
        image = modal.Image.from_registry("{BUSYBOX}")
        for _ in range(12):
            try:
                sb = modal.Sandbox.create(app=app, image=image)
                print(sb.exec("true").wait())
                sb.terminate()
            except modal.exception.Error as error:
                print(type(error).__name__)
    """
    rules = EXAMPLES / "bad-day.toml"
    reseeded = host.write("other.toml", rules.read_text().replace("seed = 7", "seed = 8"))
    first, second, other = (
        host.run_python(job, "--faults", file).out.split() for file in (rules, rules, reseeded)
    )
    assert first == second != other
    assert set(first) == {"0", "ConflictError", "ResourceExhaustedError"}


def test_a_create_that_is_refused_uses_no_rule_up(host):
    daemon = host.serve("--max-sandboxes", 2)
    daemon.create(name="taken")
    daemon.cli("fault", "load", "-", input="[[rule]]\nterminate = 'start_failed'\ntimes = 1")
    for options in ({"name": "taken"}, {"cpu": 1000}, {"workdir": "/\0"}):
        with pytest.raises(modal.exception.Error):
            daemon.create(**options)
    sb = daemon.create()
    sb.wait()
    assert sb.poll() == 128

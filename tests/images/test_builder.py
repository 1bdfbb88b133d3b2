"""The methods of `modal.Image`, the build cache, and what a build shows."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import modal
import pytest

from support import covers, processes_with, refuses, sh, unique, wait_until
from support.images import build_error, from_registry, output, uncached
from support.warm import warm_python

ROLL = "cat /proc/sys/kernel/random/uuid > /rolled"
BUILD_AND_READ = """
    import modal, sys
    app = modal.App.lookup("builder", create_if_missing=True)
    image = modal.Image.from_registry("test-busybox").run_commands({command!r})
    sb = modal.Sandbox.create("cat", "/rolled", app=app, image=image)
    print(sb.stdout.read())
"""


def pause(marker: str) -> str:
    """A command that stands still until it is killed. It never forks, so `marker` is unique."""
    return f"sh -c 'kill -STOP $$' {marker}"


@contextmanager
def paused(marker: str):
    """Waits for a step to reach its `pause`, and lets it go on afterwards."""
    [pid] = wait_until(lambda: processes_with(marker), "the step to start")
    try:
        yield
    finally:
        os.kill(pid, signal.SIGKILL)


@covers("Image.run_commands", "Image.env", "Image.workdir", evidence="docs")
def test_steps_build_on_each_other(identity_daemon):
    image = (
        from_registry()
        .env({"QUOTED": 'it\'s "two" words', "PATH": "/app:$PATH"})
        .workdir("/my app")
        .run_commands("echo $QUOTED > note", "rm -r /home && mkdir /home && mv /etc/group /group")
    )
    script = (
        "pwd; cat note; echo ${PATH%%/usr/local/bin*}; ls /home; ls /group /etc/group 2>&1 || :"
    )
    lines = output(identity_daemon, image, script).splitlines()
    assert lines[:3] == ["/my app", 'it\'s "two" words', "/app:/usr/local/sbin:"]
    assert sorted(lines[3:]) == ["/group", "ls: /etc/group: No such file or directory"]


@covers("Image.entrypoint", "Image.cmd", "Image.shell", "Image.dockerfile_commands", evidence="sdk")
def test_settings_carry_over_to_later_calls(daemon):
    image = (
        from_registry()
        .cmd(["cat", "/via"])
        .entrypoint(["env"])
        .shell(["env", "VIA=shell", "sh", "-c"])
        .dockerfile_commands("RUN echo $VIA \\", "> /via")
    )
    assert daemon.create(image=image).stdout.read() == "shell\n"


@covers("Image.from_scratch", evidence="sdk")
def test_an_image_from_scratch_has_no_programs(daemon):
    sandbox = daemon.create(image=modal.Image.from_scratch())
    assert sandbox.exec("sh").wait() == 128


@covers("Image.build", "Image.run_commands(force_build=)", evidence="docs sdk")
def test_a_step_is_cached_until_it_is_forced(daemon, monkeypatch):
    def rolled(**options) -> str:
        return output(daemon, from_registry().run_commands(command, **options), "cat /rolled")

    command = f"{ROLL} # {unique()}"
    first = rolled()
    assert rolled() == first
    with monkeypatch.context() as patch:
        patch.setenv("MODAL_IGNORE_CACHE", "1")
        assert rolled() != first
    assert rolled() == first
    forced = rolled(force_build=True)
    assert forced != first and rolled() == forced


def test_a_changed_base_rebuilds_what_follows(host):
    def rolled() -> str:
        return output(daemon, from_registry("base").run_commands(ROLL), "cat /rolled")

    daemon = host.serve()
    host.cli("image", "tag", "test-busybox", "base")
    first = rolled()
    host.cli("image", "tag", uncached().build(daemon.app()).object_id, "base")
    assert rolled() != first
    host.cli("image", "tag", "test-busybox", "base")
    assert rolled() == first


def test_identical_builds_in_one_daemon_run_once(host):
    def rolled(_) -> str:
        image = from_registry().run_commands(f"sleep 0.5; {ROLL}")
        sb = modal.Sandbox.create("cat", "/rolled", app=app, image=image)
        return sb.stdout.read()

    daemon = host.serve()
    app = daemon.app()
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(rolled, range(4)))) == 1
    assert daemon.log().count("building:") == 1


def test_identical_builds_in_two_daemons_run_once(host):
    marker = unique()
    script = BUILD_AND_READ.format(command=f"{pause(marker)}; {ROLL}")
    first, second = host.serve(), host.serve()
    with ThreadPoolExecutor(2) as pool:
        results = [pool.submit(first.python, script)]
        with paused(marker):
            results.append(pool.submit(second.python, script))
            wait_until(lambda: "waiting for the same work" in second.log(), "the second to wait")
        assert results[0].result().out == results[1].result().out
    assert "building:" not in second.log()


def test_a_kill_in_mid_build_leaves_the_store_usable(host):
    marker = unique()
    script = BUILD_AND_READ.format(command=f"{ROLL}; {pause(marker)}; :")
    doomed = host.serve()
    client = subprocess.Popen([*warm_python(), host.write("build.py", script)], env=doomed.env)
    try:
        wait_until(lambda: processes_with(marker), "the step to start")
        doomed.kill()
    finally:
        client.kill()
        client.wait()
    wait_until(lambda: not processes_with(marker), "the step to end")
    with ThreadPoolExecutor(1) as pool:
        again = pool.submit(host.serve().python, script)
        with paused(marker):
            assert not again.done()
        assert len(again.result().out.strip()) == 36


@covers("Image.run_commands(secrets=)", evidence="tested")
def test_a_build_secret_reaches_only_its_own_step(daemon):
    value, name = unique("value"), unique()
    modal.Secret.objects.create(name, {"TOKEN": value})
    secrets = [modal.Secret.from_name(name)]
    image = (
        from_registry()
        .run_commands('echo "${#TOKEN} $PLAIN" > /own', secrets=secrets, env={"PLAIN": "plain"})
        .run_commands('echo "[$TOKEN$PLAIN]" > /next')
    )
    script = 'cat /own /next; echo "[$TOKEN]"'
    assert output(daemon, image, script) == f"{len(value)} plain\n[]\n[]\n"

    error = build_error(daemon, uncached().run_commands("echo is $TOKEN; false", secrets=secrets))
    assert "is ***" in error and value not in error + daemon.log()

    def is_stored(text: str) -> bool:
        # Its exit code would also tell of files that the daemon removes meanwhile.
        return bool(daemon.run("grep", "-rlF", text, daemon.home / "images", check=False).out)

    assert is_stored(f"{len(value)} plain") and not is_stored(value)


def test_the_hosts_mirror_settings_reach_a_step_and_stay_out_of_the_image(host):
    mirror = "https://mirror.invalid/simple"
    daemon = host.serve(env={"PIP_INDEX_URL": mirror})
    image = from_registry().run_commands(
        f"test $PIP_INDEX_URL = {mirror} && ls /etc/apt/apt.conf.d/* /etc/resolv.conf && touch /ok"
    )
    assert output(daemon, image, "ls /ok; env | grep mirror; ls /etc/apt 2>/dev/null; :") == "/ok\n"
    assert not any(host.home.glob("images/trees/*/*/fs/etc/resolv.conf"))


def test_a_step_ends_with_its_command(daemon):
    marker = unique()
    uncached().run_commands(f"sh -c 'sleep 600; :' {marker} &").build(daemon.app())
    assert not processes_with(marker)


@pytest.mark.parametrize("script", ["echo oh no >&2; seq 100", "echo oh no; seq 100 >&2"])
def test_one_stream_of_a_failed_step_does_not_bury_the_other(daemon, script):
    error = build_error(daemon, uncached().run_commands(f"{script}; exit 3"))
    assert "\n100" in error and "\noh no" in error and "\n50\n" not in error


def test_a_failed_step_gives_its_command_and_last_lines(daemon):
    image = uncached().run_commands("echo fine", "seq 100; echo oh no >&2; exit 3")
    error = build_error(daemon, image)
    assert "`RUN seq 100; echo oh no >&2; exit 3` failed: exit code 3" in error
    assert "\n100" in error and "\noh no" in error and "\n50\n" not in error
    assert "fine" not in error
    with pytest.raises(modal.exception.ImageBuildError):
        daemon.create(image=image)
    assert not list(modal.Sandbox.list(app_id=daemon.app().app_id))


def test_logs_are_live_and_only_under_enable_output(daemon, tmp_path):
    marker = unique()
    script = f"""
        import modal
        app = modal.App.lookup("builder", create_if_missing=True)
        base = modal.Image.from_registry("test-busybox").run_commands("echo {marker} quiet")
        base.build(app)
        with modal.enable_output():
            base.run_commands("echo $((6 * 7))nd; {pause(marker)}; :").build(app)
    """
    shown = tmp_path / "shown"
    command = [*warm_python(), daemon.host.write("live.py", script)]
    with (
        shown.open("w") as file,
        subprocess.Popen(command, env=daemon.env, stdout=file) as client,
        paused(marker),
    ):
        wait_until(lambda: "42nd" in shown.read_text(), "the output of a running step")
    assert client.returncode == 0 and "quiet" not in shown.read_text()


@covers("Image.logs", "Image.logs.fetch", "Image.logs.tail", evidence="sdk")
def test_logs_can_be_read_after_the_build(daemon):
    image = uncached().run_commands("echo $((1 + 1))nd").run_commands("echo $((1 + 2))rd")
    image.build(daemon.app())
    last = "".join(entry.message for entry in image.logs.fetch())
    assert "3rd" in last and "2nd" not in last
    every = "".join(entry.message for entry in image.logs.fetch(layers=None))
    assert every.index("2nd") < every.index("3rd")
    assert [entry.message for entry in image.logs.tail(1)] == ["3rd\n"]
    assert "3rd" in daemon.modal("image", "logs", image.object_id).out


@covers("Image.run_commands(volumes=)", evidence="docs")
def test_a_step_reads_and_commits_volumes(daemon):
    volume = modal.Volume.from_name(unique(), create_if_missing=True)
    image = (
        uncached()
        .run_commands("echo one > /cache/f", "echo two >> /cache/f", volumes={"/cache": volume})
        .run_commands("cp /other/f /copied", volumes={"/other": volume})
    )
    assert sh(daemon.create(image=image), "cat /copied; ! ls /cache/f").out == "one\ntwo\n"
    assert b"".join(volume.read_file("f")) == b"one\ntwo\n"


@refuses("Image.run_commands(gpu=)")
def test_what_cannot_be_built_here_is_refused_by_name(daemon):
    with pytest.raises(modal.exception.UnimplementedError, match="(?i)gpu"):
        from_registry().run_commands("true", gpu="T4").build(daemon.app())
    assert "does not emulate" in build_error(daemon, from_registry(platform="linux/s390x"))

"""What is particular to `--runtime gvisor`. `pytest --gvisor` runs the other tests under it."""

import json
import shutil
from contextlib import ExitStack
from functools import cache

import modal
import pytest

from support import Host, Identity, available_identities, covers, hog, sdk, sh, wait_until
from support.calls import call, with_calls
from support.daemon import lent
from support.docker import WITH_DOCKER
from support.volumes import texts, upload

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def daemons():
    with ExitStack() as hosts:
        yield cache(lambda mode: hosts.enter_context(Host(mode)).use_gvisor().serve())


@pytest.fixture
def gvisor(daemons, identity):
    with lent(daemons(identity)) as daemon:
        yield daemon


def test_a_program_that_needs_landlock_passes_by_default_and_fails_under_gvisor(daemon, daemons):
    assert call(with_calls(daemon.create()), "landlock") == "ok"
    with lent(daemons(available_identities()[0])) as gvisor:
        assert call(with_calls(gvisor.create()), "landlock") == "ENOSYS"


def test_commands_terminals_files_and_snapshots_work(gvisor):
    sb = gvisor.create()
    assert "gVisor" in sh(sb, "dmesg").out
    assert sh(sb, "echo out; echo err >&2; exit 3", check=False) == (3, "out\n", "err\n")
    assert sh(sb, "kill -TERM 1; mount -t tmpfs t /root", check=False).code != 0

    shell = sb.exec("sh", "-c", "test -t 0 && read line && echo got $line && seq 5000", pty=True)
    shell.stdin.write("typed\n")
    shell.stdin.drain()
    assert shell.stdout.read().split()[1:] == ["got", "typed", *map(str, range(1, 5001))]

    sb.filesystem.write_text("kept", "/tmp/a/b/file")
    restored = gvisor.create(image=sb.snapshot_filesystem())
    restored.mount_image("/mounted", sb.snapshot_directory("/tmp"))
    assert sh(restored, "cat /tmp/a/b/file /mounted/a/b/file").out == "keptkept"
    assert gvisor.explain(sb)["runtime"] == "gvisor"


def test_volumes_reload_unless_they_are_in_use(gvisor):
    with modal.Volume.ephemeral() as outer, modal.Volume.ephemeral() as fixed:
        sb = gvisor.create(volumes={"/v": outer, "/fixed": fixed.read_only()})
        sh(sb, "echo -n 1 >/v/own")
        upload(outer, {"other": "2"})
        sb.reload_volumes()
        assert (sh(sb, "cat /v/*").out, texts(outer)) == ("21", {"own": "1", "other": "2"})
        assert "Read-only" in sh(sb, "touch /fixed/file", check=False).err
        assert sh(sb, "find / -xdev -name own; find /__modal -name own").out == ""

        user = sb.exec("sh", "-c", "cd /v; echo; read line")
        next(iter(user.stdout))
        with pytest.raises(modal.exception.Error, match="in use|open files"):
            sb.reload_volumes()
        assert sh(sb, "cat /v/own").out == "1"


def test_limits_end_it_as_they_end_a_container(gvisor):
    sb = gvisor.create(memory=(128, 128))
    assert sh(sb, f"{hog(96)}; head -n 1 /proc/meminfo").out.split()[1] == str(128 << 10)
    with pytest.raises(modal.exception.ConflictError, match="memory limit"):
        sb.exec("sh", "-c", f"{hog(256)}; sleep 600").wait()
    assert (sb.poll(), sb.status().termination_reason.value) == (137, "memory_limit")


def test_a_fork_fails_at_the_process_limit_and_gvisor_lives(host):
    sb = host.use_gvisor().serve("--pids-limit", 20).create()
    loop = "for i in $(seq 40); do sleep 600 >/dev/null 2>&1 & done"
    assert "can't fork" in sh(sb, loop, check=False).err
    assert sb.exec("killall", "sleep").wait() == 0
    wait_until(lambda: sh(sb, "true | true", check=False).code == 0, "room for a fork")


def test_a_function_runs_under_it(python_host):
    script = """
        import subprocess
        import modal
        app = modal.App()

        @app.function(serialized=True)
        def kernel():
            return subprocess.getoutput("dmesg")

        with app.run():
            print(kernel.remote())
    """
    with Host(home=python_host.home, busybox=False) as host:
        assert "gVisor" in host.use_gvisor().run_python(script, "--fresh").out


@sdk(since="1.7")
@covers("Sandbox.create(runtime=)", evidence="sdk docs")
@pytest.mark.skipif(available_identities() == [Identity.SINGLE], reason="needs a range of ids")
def test_a_request_for_a_vm_or_docker_gets_a_nested_container_all_the_same(host):
    daemon = host.use_gvisor().serve("--allow-nesting")
    requests = [{"runtime": "gvisor"}, {"runtime": "vm"}, {"experimental_options": WITH_DOCKER}]
    got = [daemon.explain(daemon.create(**request))["runtime"] for request in requests]
    assert got == ["gvisor", "nested", "nested"]


class TestKeptFiles:
    @pytest.fixture(scope="class")
    @classmethod
    def kept(cls):
        """A host whose daemons no longer use gVisor, and the id of a sandbox that did."""
        with Host() as host:
            daemon = host.use_gvisor().serve("--keep", "all")
            sb = daemon.create()
            sh(sb, "echo kept >/note")
            sb.terminate(wait=True)
            daemon.stop()
            del host.env["SANDLOT_RUNTIME"]
            yield host, sb.object_id

    def test_a_shell_runs_under_gvisor_again(self, kept):
        host, sandbox_id = kept
        assert "gVisor" in host.cli("shell", sandbox_id, "--", "dmesg").out

    def test_a_daemon_without_gvisor_copies_them_and_runs_none(self, kept):
        host, sandbox_id = kept
        plain = host.serve()
        refused = plain.cli("shell", sandbox_id, "--", "true", check=False)
        assert refused.code != 0 and "ran under gVisor" in refused.err
        plain.cli("cp", f"{sandbox_id}:/note", "note")
        assert (host.folder / "note").read_text() == "kept\n"


def test_a_missing_or_broken_runsc_is_named(host):
    missing = host.cli("run", "--runtime=gvisor", "--runsc=/none", "--", "true", check=False)
    assert missing.code != 0 and "/none" in missing.err and "gvisor.dev" in missing.err

    def tried(*options):
        checks = json.loads(host.cli("doctor", "--json", *options, check=False).out)["checks"]
        return next(check for check in checks if check["name"] == "gvisor")

    broken = tried("--runsc", shutil.which("busybox"))
    assert broken["status"] == "failed" and "applet not found" in broken["detail"]
    assert "gvisor.dev" in tried("--runsc=/none")["fix"]
    host.use_gvisor()
    assert tried()["status"] == "ok"

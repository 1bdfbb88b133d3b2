"""What `--allow-nesting` allows, and what still holds against a workload that uses it."""

from contextlib import ExitStack
from functools import cache

import modal
import pytest

from support import Host, Identity, available_identities, hog, refuses, sh, usage, wait_until
from support.calls import with_calls
from support.daemon import lent
from support.docker import WITH_DOCKER
from support.volumes import texts, upload

WITH_RANGE = [mode for mode in available_identities() if mode != Identity.SINGLE]


@pytest.fixture(scope="module")
def daemons():
    with ExitStack() as hosts:
        yield cache(lambda mode: hosts.enter_context(Host(mode)).serve("--allow-nesting"))


@pytest.fixture
def daemon(daemons, identity):
    with lent(daemons(identity)) as daemon:
        yield daemon


def ends_at_its_memory_limit(sandbox) -> bool:
    with pytest.raises(modal.exception.ConflictError, match="memory limit"):
        sandbox.exec("sh", "-c", f"{hog(96)}; sleep 5").wait()
    return sandbox.status().termination_reason.value == "memory_limit"


@refuses("Sandbox.create(experimental_options=enable_docker)")
def test_without_the_flag_docker_is_refused_and_the_flag_is_named(host):
    with pytest.raises(modal.exception.Error, match="enable_docker.*--allow-nesting"):
        host.serve().create(experimental_options=WITH_DOCKER)


def test_any_sandbox_may_mount_in_a_user_namespace_of_its_own(daemon):
    sb = daemon.create()
    inside = "mount -t tmpfs t /root && mount -t proc p /proc && echo $$ /proc/[0-9]*"
    assert sh(sb, f"unshare -Urmpf sh -c '{inside}'").out == "1 /proc/1\n"
    assert sh(sb, "mount -t tmpfs t /root", check=False).code != 0
    assert daemon.explain(sb)["runtime"] == "container"


def test_a_cgroup_that_it_mounts_anew_does_not_hold_its_limits(daemon):
    sb = daemon.create(memory=(32, 32))
    lift = """
        mount -t cgroup -o memory c /root || mount -t cgroup2 c /root || exit
        for file in memory.memsw.limit_in_bytes memory.limit_in_bytes memory.max; do
            echo 1000000000 >/root/$file
        done
        echo mounted
    """
    with_namespaces = ("unshare", "-Urm", "calls", "in_cgroup_namespace", "sh", "-c", lift)
    assert with_calls(sb).exec(*with_namespaces).stdout.read() == "mounted\n"
    assert ends_at_its_memory_limit(sb)


@pytest.mark.skipif(Identity.SINGLE not in available_identities(), reason="needs that mode")
def test_with_one_id_docker_is_refused_by_name(daemons):
    with pytest.raises(modal.exception.Error, match="Docker.*range of user ids.*subuid"):
        daemons(Identity.SINGLE).create(experimental_options=WITH_DOCKER)


@pytest.mark.parametrize("identity", WITH_RANGE, ids=str)
class TestNestedContainer:
    @pytest.fixture
    def create(self, daemon):
        return lambda **options: daemon.create(experimental_options={"vm_runtime": True}, **options)

    def test_its_root_can_mount_and_change_its_network_but_not_reach_init(self, daemon, create):
        sb = create()
        sh(sb, "mount -t tmpfs t /root && ip link add own type bridge && hostname other")
        assert "Permission denied" in sh(sb, "ls /proc/1/fd/ /proc/1/root/", check=False).err
        assert daemon.explain(sb)["runtime"] == "nested"

    def test_a_read_only_volume_stays_so_and_a_writable_one_reloads(self, create):
        with modal.Volume.ephemeral() as fixed, modal.Volume.ephemeral() as changing:
            upload(fixed, {"file": "kept"})
            sb = create(volumes={"/fixed": fixed.read_only(), "/changing": changing})
            write = (
                "mount -o remount,rw /fixed; mount -o remount,bind,rw /fixed; echo x >/fixed/file"
            )
            for name in ("first", "second"):
                assert "Read-only file system" in sh(sb, write, check=False).err
                sh(sb, f"touch /changing/{name}")
                sb.reload_volumes()
            assert (texts(fixed), set(texts(changing))) == ({"file": "kept"}, {"first", "second"})

    def test_its_own_cgroups_loosen_no_limit_and_go_with_it(self, daemon, create):
        sb = create(memory=(32, 32))
        lift = """
            cd /sys/fs/cgroup; cd memory 2>/dev/null
            for file in memory.memsw.limit_in_bytes memory.limit_in_bytes memory.max; do
                test ! -e $file || echo 1000000000 >$file
            done
            for depth in $(seq 30); do mkdir $(seq -s x 60) && cd -P $(seq -s x 60) || break; done
            echo $depth
        """
        assert int(sh(sb, lift).out) > 20
        assert ends_at_its_memory_limit(sb)
        wait_until(lambda: not usage.cgroups(sb.object_id), "no cgroup left")

    def test_a_sidecar_runs_beside_it(self, daemon, create):
        sb = create()
        image = modal.Image.from_registry("test-busybox").build(daemon.app())
        sidecar = sb._experimental_sidecars.create("sleep", "600", name="side", image=image)
        assert sh(sidecar, "echo fine").out == "fine\n"

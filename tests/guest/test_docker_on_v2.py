"""Docker inside a sandbox of an ordinary user's daemon, on cgroup v2."""

from dataclasses import replace

import modal
import pytest

from support import Host, Identity, sh, wait_until
from support.docker import DIND, build_stand_in, check_memory_kills, start_docker
from support.guest import X86_64, Guest, GuestHost

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200, func_only=True)]

# Under emulation, each megabyte is slow to import.
PACK = """
    rm -r /usr/libexec/docker/cli-plugins /usr/bin/ctr /usr/bin/apt* /usr/lib/*/perl-base
    rm -r /usr/lib/*/gconv /usr/share /var/lib/dpkg /var/cache
    tar --create --directory / bin etc lib lib64 root run sbin tmp usr var
"""


def test_docker_runs_with_a_network_and_limits(python_host):
    build_stand_in(python_host)
    with Host(home=python_host.home, busybox=False) as outside:
        source = outside.serve("--fresh").create(
            "sleep", "600", image=modal.Image.from_registry(DIND)
        )
        archive = outside.write(
            "docker.tar", source.exec("sh", "-c", PACK, text=False).stdout.read()
        )
        with Guest(replace(X86_64, memory_mib=1024), {"docker.tar": archive}) as guest:
            host = GuestHost(guest, Identity.SUBORDINATE)
            host.cli("image", "import", DIND, "/payload/docker.tar")
            sb = start_docker(host.serve("--allow-nesting"), "dockerd", memory=(256, 256))
            assert sh(sb, "docker info --format {{.CgroupVersion}}").out == "2\n"
            look = "cat /sys/fs/cgroup/pids.max; ip route"
            run = f"docker run --rm --pids-limit 9 busybox sh -c '{look}'"
            assert sh(sb, run).out.startswith("9\ndefault via 172.17.0.1")

            check_memory_kills(sb)
            left = f"find /sys/fs/cgroup -name '{sb.object_id}*'"
            wait_until(lambda: not guest.sh(left, check=False).out, "no cgroup left")

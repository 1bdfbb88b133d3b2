"""What programs expect of a container's owners, ports, inode numbers and system files."""

import re
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from support import Identity, sh, unique, usage, wait_until
from support.calls import call, with_calls
from support.images import from_registry, member, output, tar_of
from support.thin import ThinGateway

FOREIGN = "231664:89939"


@pytest.fixture
def box(identity_daemon):
    return identity_daemon.create()


def test_chown_to_an_id_outside_the_map_succeeds_and_does_nothing(identity_daemon, box):
    archive = tar_of(
        member("release", type=tarfile.DIRTYPE, uid=231664, gid=89939),
        member("release/file", b"text", uid=231664, gid=89939),
        member("release/link", type=tarfile.SYMTYPE, linkname="file", uid=5, gid=89939),
    )
    box.filesystem.write_bytes(archive, "/release.tar")
    assert sh(box, "tar xf /release.tar -C /").err == ""
    for owner in (FOREIGN, "65536", ":65536", "4294967294", "7:100000"):
        sh(box, f"chown -hR {owner} /release")
    assert sh(box, "stat -c %u:%g /release /release/*").out.split() == ["0:0"] * 3

    last = "0:0" if identity_daemon.identity == Identity.SINGLE else "65535:65535"
    script = "chown 65535 /release; chgrp 65535 /release; stat -c %u:%g /release"
    assert sh(box, script).out == f"{last}\n"


def test_a_build_step_has_the_same_owners_and_host_name(daemon):
    step = f"cp /etc/hostname /name && chown {FOREIGN} /name # {unique()}"
    assert output(daemon, from_registry().run_commands(step), "cat /name") == "modal\n"


def test_etc_hostname_holds_the_host_name(box):
    assert sh(box, "cat /etc/hostname; hostname").out == "modal\nmodal\n"


def test_any_user_binds_a_low_port(box):
    assert call(with_calls(box), "bind 80", "user") == "ok"


@pytest.mark.parametrize("options", [(), ("--disk-limit", "16MiB")], ids=["plain", "disk-limit"])
def test_inode_numbers_differ_as_javascript_numbers(new_host, identity, options):
    box = new_host(identity).serve(*options).create()
    files = "/ /etc /etc/* /bin/busybox /bin/sh /new /__modal/.bin/*"
    rows = [row.split() for row in sh(box, f"touch /new; stat -c '%d %i' {files}").out.splitlines()]
    assert all(int(inode) < 2**53 for _, inode in rows)
    assert len(set(map(tuple, rows))) == len(rows)
    if not options:
        assert len({device for device, _ in rows}) == 1


def test_a_process_of_another_exec_can_be_traced_and_init_cannot(box):
    child = sh(with_calls(box), "sleep 600 >/dev/null 2>&1 & echo $!").out.strip()
    assert (call(box, f"trace {child}"), call(box, "trace 1")) == ("ok", "EPERM")


def test_cpu_shares_can_be_written_and_changes_no_limit(identity_daemon):
    box, shares = identity_daemon.create(cpu=0.5), "/sys/fs/cgroup/cpu/cpu.shares"
    assert sh(box, f"cat {shares}; echo 2048 >{shares}; cat {shares}").out == "512\n2048\n"
    box.filesystem.write_text("2", shares)
    assert box.filesystem.read_text(shares) == "2"

    real = f"find /sys/fs/cgroup -path '*/{box.object_id}-*'"
    real += r" \( -name cpu.shares -o -name cpu.weight \) -exec cat {} + 2>/dev/null || true"
    assert identity_daemon.run("sh", "-c", real).out.split() in (["512"], ["50"])


def throttled_periods(cgroups: list[str]) -> int:
    """Read from outside and with no new process, since the time that this takes is counted too."""
    files = [Path(folder, "cpu.stat") for folder in cgroups]
    stat = "".join(file.read_text() for file in files if file.exists())
    return max(map(int, re.findall(r"nr_throttled (\d+)", stat)))


@pytest.mark.slow
def test_a_kill_does_not_wait_its_turn_under_a_tiny_cpu_quota(host):
    daemon = host.serve()
    box = daemon.create(cpu=(0.05, 0.05), timeout=3600)
    victim = box.exec("sh", "-c", "echo; while :; do :; done", timeout=600)
    next(iter(victim.stdout))
    spinner = "(while [ ! -e /go ]; do sleep 1; done; while :; do :; done)"
    busy = f"for n in $(seq 50); do {spinner} >/dev/null 2>&1 & done; touch /go"
    sh(box, busy)
    cgroups = usage.cgroups(box.object_id)

    # The quota's periods are a clock that a loaded machine does not distort.
    start = wait_until(lambda: throttled_periods(cgroups))
    wait_until(lambda: throttled_periods(cgroups) > start + 20)
    before = throttled_periods(cgroups)
    daemon.advance("601s")
    assert victim.wait() == 137
    assert throttled_periods(cgroups) - before < 15

    # Here the start alone takes longer than the timeout.
    with closing(ThinGateway(daemon)) as gateway:
        before = throttled_periods(cgroups)
        reply = gateway.post("exec", sandbox_id=box.object_id, command=["sleep", "600"], timeout=1)
    assert reply["timed_out"]
    assert throttled_periods(cgroups) - before < 30

"""A host that cannot enforce limits, or that runs out of descriptors."""

import os
import resource

import modal
import pytest

from support import hog, sh, usage

_HIDE_CGROUPS = 'mount -t tmpfs -o ro none /sys/fs/cgroup && exec "$@"'


@pytest.fixture
def bare_host(new_host):
    privilege = ["--map-root-user"] if os.geteuid() else []
    return new_host(wrap=["unshare", "--mount", *privilege, "sh", "-c", _HIDE_CGROUPS, "sh"])


@pytest.mark.filterwarnings("ignore::modal.exception.ServerWarning")
def test_a_limit_that_will_be_refused_is_warned_of_before_any_build(bare_host):
    daemon = bare_host.serve()
    assert "cannot enforce a memory limit" in daemon.log() and "--ignore-limits" in daemon.log()
    with pytest.raises(modal.exception.Error, match="--ignore-limits"):
        daemon.create(memory=(32, 32))
    sh(sb := daemon.create(), "true")
    assert "not measured" in daemon.cli("ps").out
    assert "not measured" in daemon.cli("explain", sb.object_id).out


def test_ignore_limits_runs_without_them_and_warns(bare_host):
    daemon = bare_host.serve("--ignore-limits", "--pids-limit", 8)
    with pytest.warns(match="Running without a limit"):
        sb = daemon.create(memory=(32, 32), cpu=(1, 1))
    sh(sb, hog(64))
    assert daemon.explain(sb)["memory_limit_bytes"] is None


def test_ignore_limits_leaves_a_limit_that_can_be_enforced(host):
    sb = host.serve("--ignore-limits").create("sh", "-c", hog(200), memory=(32, 32))
    sb.wait(raise_on_termination=False)
    assert sb.poll() == 137


def test_running_out_of_descriptors_is_not_blamed_on_the_command(host):
    daemon = host.serve("--faults", host.write("f.toml", "[[rule]]\ndelay_start = '1h'"))
    sb = daemon.create("true")
    limits = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
    # Room for the connection of `clock advance`, and for too little else.
    resource.prlimit(
        daemon.pid, resource.RLIMIT_NOFILE, (usage.descriptors(daemon.pid) + 3, limits[1])
    )
    daemon.advance("1h")
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, limits)
    record = daemon.explain(sb)
    assert record["termination_reason"] == "start_failed"
    assert "ulimit -n" in record["advice"][0] and "ENTRYPOINT" not in str(record["advice"])

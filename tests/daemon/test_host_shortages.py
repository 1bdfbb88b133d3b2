"""What the daemon says when its host lacks something."""

import os
import resource

import modal
import pytest

from support import sh


@pytest.mark.slow
def test_running_out_of_descriptors_is_named_at_whichever_step_it_happens(host):
    daemon = host.serve()
    sh(daemon.create(), "true")
    limit = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
    failures = []
    for spare in range(24):
        used = set(map(int, os.listdir(f"/proc/{daemon.pid}/fd")))
        free = [number for number in range(1000) if number not in used]
        resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (free[spare], limit[1]))
        sandbox = None
        try:
            sandbox = daemon.create("true")
            sandbox.wait(raise_on_termination=False)
        except modal.exception.Error as error:
            failures.append(str(error))
        finally:
            resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, limit)
        if sandbox and sandbox.returncode != 0:
            failures.append(daemon.cli("explain", sandbox.object_id).out)

    assert 5 < len(failures) < 24
    assert [text for text in failures if "ulimit -" not in text] == []
    assert [text for text in failures if "ENTRYPOINT" in text] == []
    assert sh(daemon.create(), "echo fine").out == "fine\n"


def test_a_home_path_that_is_too_long_is_named(host):
    home = host.folder.joinpath(*["x" * 200] * 3)
    refused = host.cli("run", "--home", home, "--", "true", check=False)
    assert refused.code != 0
    assert "shorter path" in refused.err

"""A readiness probe's patience follows the clock."""

import modal
import pytest

from support import sh


@pytest.mark.slow
def test_a_probe_is_given_up_after_five_minutes(daemon):
    probe = modal.Probe.with_exec("test", "-e", "/tmp/up")
    sb = daemon.create(readiness_probe=probe, timeout=3600)
    sh(sb, "true")
    daemon.advance("5m")
    sh(sb, "touch /tmp/up")
    with pytest.raises(modal.exception.TimeoutError):
        sb.wait_until_ready(timeout=1)
    assert sb.poll() is None

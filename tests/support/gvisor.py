"""The tests that do not hold under `pytest --gvisor`. docs/runtimes.md lists the differences."""

import pytest

_HOST_PROCESSES = "it looks among the host's processes, which are gVisor's and not the workload's"

EXCEPTIONS = {
    "test_sidecars_end_with_their_sandbox": _HOST_PROCESSES,
    "test_networking_adds_no_process": _HOST_PROCESSES,
    "test_udp_and_ping_fail_at_once": "BusyBox's ping needs a raw socket",
    "test_shared_memory_counts_and_the_page_cache_does_not": "/dev/shm is full at half the limit",
    "test_doctor_finds_that_every_limit_works": "doctor then has one more check",
}


def mark_exceptions(items: list[pytest.Item]) -> None:
    for item in items:
        if reason := EXCEPTIONS.get(item.originalname):
            item.add_marker(pytest.mark.xfail(reason=reason, run=False))

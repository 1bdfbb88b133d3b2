"""Chains of snapshots match the live tree. `make soak` raises SOAK_SNAPSHOTS."""

import os
import tempfile
from pathlib import Path

import pytest

from support import Host
from support.host import remove_tree
from support.snapshot_model import History

SNAPSHOTS = int(os.environ.get("SOAK_SNAPSHOTS", 60))
HOMES = {"disk": "/var/tmp", "tmpfs": "/dev/shm"}
LONGEST_HISTORY = 200


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("kind", HOMES)
def test_every_snapshot_has_the_files_of_its_moment(kind):
    home = Path(tempfile.mkdtemp(prefix="sandlot-test-", dir=HOMES[kind]))
    try:
        with Host(home=home) as host:
            daemon = host.serve()
            for start in range(0, SNAPSHOTS, LONGEST_HISTORY):
                History(daemon, f"{kind} {start}").run(min(LONGEST_HISTORY, SNAPSHOTS - start))
    finally:
        remove_tree(home)

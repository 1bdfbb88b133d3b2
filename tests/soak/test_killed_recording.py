"""A daemon is killed while it records. `make soak` raises SOAK_KILLS."""

import os
import random
import time

from support import sh
from support.site import SITE_ADDRESS, Site
from support.world import World

KILLS = max(2, int(os.environ.get("SOAK_KILLS", 0)) // 20)
FETCH = f"wget -qO- 'http://{SITE_ADDRESS}/large?mib=2&run={{run}}&n='$n | wc -c"


def test_all_that_a_killed_recording_had_delivered_replays():
    seeded = random.Random(os.environ.get("SOAK_SEED", "1"))
    with World() as world, world.new_host() as host:
        Site().publish(world)
        folder, delivered = host.folder / "recording", []
        for run in range(KILLS):
            daemon = world.serve(host, "--record", folder)
            loop = f"for n in $(seq 10000); do {FETCH.format(run=run)}; done"
            sizes = iter(daemon.create().exec("sh", "-c", loop, bufsize=1).stdout)
            delivered.append(seeded.randrange(1, 10))
            assert {next(sizes) for _ in range(delivered[-1])} == {f"{2 << 20}\n"}
            time.sleep(seeded.random() / 50)
            daemon.kill()

        world.serve(host, "--record", folder).stop()
        assert not any(path.stat().st_size for path in (folder / "partial").iterdir())
        sb = world.serve(host, "--replay", folder).create()
        for run, count in enumerate(delivered):
            loop = f"for n in $(seq {count}); do {FETCH.format(run=run)}; done"
            assert sh(sb, loop).out == f"{2 << 20}\n" * count

"""What sandlot adds to gVisor's own start and exec."""

from collections.abc import Iterator
from functools import partial

import peers
from frame import Bench, Line, in_turn
from rig import Rig


def gvisor(bench: Bench) -> Iterator[Line]:
    ours = Rig(bench, gvisor=True)
    starts = {
        "thin client": ours.time_start,
        "`runsc run`": lambda: peers.timed(ours.peers.runsc_run()),
    }
    thin, runsc = in_turn(bench.size(20, quick=2), starts)
    yield Line("Create to first result under gVisor, thin client", thin, runsc, at_most=1.3)

    execs = {
        "thin client": partial(ours.time_exec, ours.client.create()),
        "`runsc exec`": partial(peers.timed, ours.peers.runsc_exec()),
    }
    thin, runsc = in_turn(bench.size(50, quick=3), execs)
    yield Line("Exec round trip under gVisor, thin client", thin, runsc, at_most=0.6)

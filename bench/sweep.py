"""What a sweep adds to each of its cases."""

import json
from collections.abc import Iterator

from frame import Bench, Figure, Line, milliseconds
from support import BUSYBOX, Host

# It tells its own time, so that all the rest is the sweep's.
PROGRAM = f"""
    start=$(date +%s%N)
    call() {{ curl -s --noproxy '*' -H 'Content-Type: application/json' -d "$2" "$1"; }}
    call "$SANDLOT_GATEWAY_URL/sandbox/create" '{{"image": "{BUSYBOX}"}}' >&2
    echo $(($(date +%s%N) - start)) >> "$0"
"""


def overhead(bench: Bench) -> Iterator[Line]:
    host = bench.cleanup.enter_context(Host())
    times, samples = host.folder / "times", []
    sweep = ["sweep", "--out", "out", "--jobs", 1, "--fail-on", "hung"]
    for _ in range(bench.size(10, quick=1)):
        times.write_text("")
        elapsed = milliseconds(lambda: host.cli(*sweep, "--", "sh", "-c", PROGRAM, times))
        runs = [int(line) / 1e6 for line in times.read_text().split()]
        assert len(runs) == 2 + len(
            json.loads((host.folder / "out/sweep.json").read_text())["cases"]
        )
        assert len(runs) > 2
        samples.append((elapsed - sum(runs)) / len(runs))
    yield Line("What a sweep adds to each case", Figure("sandlot", samples), at_most=100)

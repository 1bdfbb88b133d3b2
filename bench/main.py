"""Measures sandlot beside its peers, and prints the table of docs/performance.md."""

import argparse
import os
import platform
import re
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import files
import functions
import images
import network
import runtimes
import scale
import speed
import storage
import sweep
import table
from frame import Bench, Row
from support import enclosure

ROWS: dict[str, Row] = {
    "start": speed.start,
    "exec": speed.exec_round_trip,
    "burst": speed.burst,
    "cycles": speed.cycles,
    "run": speed.run_true,
    "stdout": speed.stdout,
    "gvisor": runtimes.gvisor,
    "files": files.jobs,
    "network": network.throughput,
    "replay": network.replay,
    "functions": functions.calls,
    "collections": storage.collections,
    "web": functions.web,
    "idle": scale.idle,
    "idle-volumes": storage.idle_volumes,
    "busy": scale.busy,
    "history": scale.history,
    "search": scale.search,
    "keeping": scale.keeping,
    "image-size": images.size,
    "snapshots": images.series,
    "pull": images.pull,
    "sweep": sweep.overhead,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of: {' '.join(ROWS)}")
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that it runs")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}; choose from: {' '.join(ROWS)}")
    if os.geteuid() != 0:
        parser.error("the peers run as root, so this has to as well")
    if enclosure.is_needed():
        return enclosure.run([sys.executable, *sys.argv])

    print(f"{machine()}{'; quick sizes' if arguments.quick else ''}\n\n{table.heading()}")
    started, missed = time.monotonic(), 0
    for name in arguments.rows or ROWS:
        with ExitStack() as cleanup:
            for line in ROWS[name](Bench(arguments.quick, cleanup)):
                print(table.render(line), flush=True)
                missed += not line.met
    print(f"\nGoals missed: {missed}. It took {time.monotonic() - started:.0f} s.")
    return 0


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = model[1] if model else platform.machine()
    load = os.getloadavg()[0]
    return f"{os.cpu_count()} CPUs ({processor}), Linux {platform.release()}, load {load:.1f}"


if __name__ == "__main__":
    sys.exit(main())

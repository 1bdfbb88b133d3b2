"""How long it takes to start, to run a command and to deliver output."""

import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import peers
import rig
from frame import Bench, Figure, Line, in_turn, milliseconds
from rig import Rig, SdkStarts
from support import unique, usage
from support.thin import ThinGrpc


def start(bench: Bench) -> Iterator[Line]:
    ours = Rig(bench)
    thin, sdk, bubblewrap, crun, podman = in_turn(
        bench.size(100, quick=5),
        {
            "thin client": ours.time_start,
            "SDK": SdkStarts().time_start,
            "bubblewrap run": partial(peers.timed, ours.peers.bubblewrap_run()),
            "`crun run`": lambda: peers.timed(ours.peers.crun_run()),
            "`podman run`": partial(peers.timed, ours.peers.podman_run()),
        },
    )
    work = "Create to first result, thin client"
    yield Line(work, thin, bubblewrap, at_most=1)
    yield Line(work, thin, crun, at_most=0.5)
    yield Line(work, thin, podman)
    yield Line("Create to first result, Python SDK", sdk, bubblewrap, at_most=2)


def exec_round_trip(bench: Bench) -> Iterator[Line]:
    ours = Rig(bench)
    thin, bubblewrap, crun, podman = in_turn(
        bench.size(100, quick=5),
        {
            "thin client": partial(ours.time_exec, ours.client.create()),
            "bubblewrap run": partial(peers.timed, ours.peers.bubblewrap_run()),
            "`crun exec`": partial(peers.timed, ours.peers.crun_exec()),
            "`podman exec`": partial(peers.timed, ours.peers.podman_exec()),
        },
    )
    work = "Exec round trip, thin client"
    yield Line(work, thin, bubblewrap, at_most=0.5)
    yield Line(work, thin, crun, at_most=0.25)
    yield Line(work, thin, podman)


def burst(bench: Bench) -> Iterator[Line]:
    count, ours = bench.size(100, quick=10), Rig(bench)
    threads = bench.cleanup.enter_context(ThreadPoolExecutor(count))
    clients = [ours.new_client() for _ in range(count)]

    def sandboxes() -> float:
        started: list[str] = []
        elapsed = milliseconds(lambda: started.extend(threads.map(rig.start, clients)))
        for sandbox_id in started:
            ours.client.terminate(sandbox_id)
        return elapsed

    def containers() -> float:
        commands = [ours.peers.crun_run() for _ in range(count)]
        return milliseconds(lambda: list(threads.map(peers.timed, commands)))

    rivals = {"sandlot": sandboxes, f"{count} `crun run` at once": containers}
    thin, crun = in_turn(bench.size(7, quick=1), rivals)
    yield Line(f"{count} starts at once", thin, crun, at_most=0.45)


def cycles(bench: Bench) -> Iterator[Line]:
    """With no pause between them, work done ahead of a start or after an end is paid for too."""
    count, ours = bench.size(1000, quick=10), Rig(bench)

    def each(name: str, cycle: Callable[[], object]) -> Figure:
        cycle()
        return Figure(name, [milliseconds(lambda: [cycle() for _ in range(count)]) / 1000], "s")

    thin = each("sandlot", lambda: ours.client.terminate(rig.start(ours.client)))
    crun = each("the same with crun", ours.peers.crun_cycle)
    yield Line(f"{count:,} cycles of create, exec and terminate", thin, crun, at_most=0.5)


def run_true(bench: Bench) -> Iterator[Line]:
    ours = Rig(bench)
    command = ours.host.command("run", "--", "true")
    run, bubblewrap = in_turn(
        bench.size(100, quick=5),
        {
            "sandlot": partial(peers.timed, command, ours.host.env),
            "bubblewrap run": partial(peers.timed, ours.peers.bubblewrap_run()),
        },
    )
    yield Line("`sandlot run -- true`", run, bubblewrap, at_most=5)


def stdout(bench: Bench) -> Iterator[Line]:
    mebibytes, ours = bench.size(1024, quick=32), Rig(bench)
    writer = ["dd", "if=/dev/zero", "bs=1M", f"count={mebibytes}", "status=none"]
    growth: list[float] = []

    def through_sandlot() -> float:
        sandbox_id, client = ours.client.create(), ThinGrpc(ours.daemon)
        task_id, exec_id = client.enter(sandbox_id), unique()

        def read() -> None:
            client.start_exec(task_id, exec_id, *writer)
            pieces = client.receive(client.ask_for_stdout(task_id, exec_id))
            assert sum(map(len, pieces)) > mebibytes << 20

        before = usage.reset_peak_memory(ours.daemon.pid)
        elapsed = milliseconds(read)
        growth.append((usage.status(ours.daemon.pid, "VmHWM") - before) / 1024)
        client.close()
        ours.client.terminate(sandbox_id)
        return mebibytes / elapsed * 1000

    def through_pipe() -> None:
        command, buffer = [str(ours.peers.root / "bin/busybox"), *writer], bytearray(1 << 20)
        with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as process:
            read_into = process.stdout.readinto  # type: ignore[union-attr]
            assert sum(iter(lambda: read_into(buffer), 0)) == mebibytes << 20

    rivals = {
        "sandlot": through_sandlot,
        "a plain pipe": lambda: mebibytes / milliseconds(through_pipe) * 1000,
    }
    thin, pipe = in_turn(bench.size(3, quick=1), rivals, unit="MiB/s")
    yield Line(f"{mebibytes:,} MiB of stdout, thin client", thin, pipe, at_least=0.4)
    yield Line("The daemon's peak growth meanwhile", Figure("", [max(growth)], "MiB"), at_most=64)

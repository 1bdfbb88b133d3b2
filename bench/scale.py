"""What many sandboxes cost, when they are idle, busy or long gone."""

import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

from modal_proto import api_pb2

import peers
import rig
from frame import Bench, Figure, Line, in_turn, milliseconds
from rig import Rig
from support import usage
from support.dashboard import address, fetch
from support.thin import CLIENT, ThinGrpc

# Longer than the daemon keeps a spare thread.
SETTLING_SECONDS = 12
CLIENTS = 10
NONE = "the same with none"


def idle(bench: Bench) -> Iterator[Line]:
    count, empty, crowded = bench.size(5000, quick=20), Rig(bench), Rig(bench)
    pid = crowded.daemon.pid
    probes = {each: rig.start(each.client) for each in (empty, crowded)}
    measures: dict[str, Callable[[Rig], float]] = {
        "create to first result": Rig.time_start,
        "exec": lambda each: each.time_exec(probes[each]),
    }
    # The daemons share a kernel, whose costs also grow. Only these figures are free of the crowd.
    runs = bench.size(50, quick=5)
    before = [in_turn(runs, {NONE: partial(it, crowded)})[0] for it in measures.values()]
    time.sleep(SETTLING_SECONDS)
    memory, threads = _memory_kib(), usage.status(pid, "Threads")
    for _ in range(count):
        rig.start(crowded.client)
    time.sleep(SETTLING_SECONDS)

    work = "An idle sandbox, kernel memory included"
    yield Line(work, Figure("", [(_memory_kib() - memory) / count], "KiB"), at_most=500)
    many = f"{count:,} idle sandboxes"
    seconds, used, counts = bench.size(30, quick=1), usage.cpu_seconds(pid), []
    for _ in range(seconds):
        time.sleep(1)
        counts.append(usage.status(pid, "Threads") - threads)
    share = (usage.cpu_seconds(pid) - used) / seconds * 100
    # The daemon's periodic tidying borrows threads for a while, with sandboxes or without.
    yield Line(f"{many}: added to the daemon", Figure("", [min(counts)], "threads"), at_most=0)
    yield Line(f"{many}: the daemon's CPU", Figure("", [share], "% of a core"), at_most=1)

    # The daemon has closed the connections that lay idle meanwhile.
    for each in (empty, crowded):
        each.client = each.new_client()
    for (work, measure), alone in zip(measures.items(), before, strict=True):
        rivals = {
            many: partial(measure, crowded),
            "an empty daemon beside it": partial(measure, empty),
        }
        ours, beside = in_turn(runs, rivals)
        yield Line(f"{many}: {work}", ours, alone, at_most=1.5)
        yield Line(f"{many}: {work}", ours, beside, at_most=1.5)


def _memory_kib() -> int:
    """All that the machine's processes and its kernel hold, but for the cache of files."""
    sizes = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    kinds = ("AnonPages", "Shmem", "Slab", "KernelStack", "PageTables", "Percpu")
    return sum(int(sizes[f"{kind}:"]) for kind in kinds)


def busy(bench: Bench) -> Iterator[Line]:
    many, few, seconds = (
        bench.size(300, quick=20),
        bench.size(30, quick=10),
        bench.size(15, quick=3),
    )
    ours, other = (_cpu_of_a_command(Rig(bench), count, seconds) for count in (many, few))
    work = f"{many} sandboxes with a command each second: the daemon's CPU for one"
    yield Line(work, Figure("", [ours]), Figure(f"the same with {few}", [other]), at_most=1.2)


def _cpu_of_a_command(ours: Rig, count: int, seconds: int) -> float:
    """In milliseconds. The commands are spread evenly over each second."""
    sandboxes = [rig.start(ours.client) for _ in range(count)]
    clients = [ours.new_client() for _ in range(CLIENTS)]
    started, used = time.monotonic(), usage.cpu_seconds(ours.daemon.pid)

    def send(first: int) -> None:
        for command in range(first, count * seconds, CLIENTS):
            time.sleep(max(0, started + command / count - time.monotonic()))
            clients[first].exec(sandboxes[command % count], peers.TRUE)

    with ThreadPoolExecutor(CLIENTS) as threads:
        list(threads.map(send, range(CLIENTS)))
    used = usage.cpu_seconds(ours.daemon.pid) - used
    for sandbox_id in sandboxes:
        clients[0].terminate(sandbox_id)
    return used / (count * seconds) * 1000


def history(bench: Bench) -> Iterator[Line]:
    count, new, old = bench.size(100_000, quick=1000), Rig(bench), Rig(bench)
    old.time_start()
    _multiply_record(old.host.home / "state.db", count)

    def start_up(each: Rig) -> float:
        return peers.timed(each.host.command("run", "--", "true"), each.host.env)

    def listing(each: Rig) -> float:
        with closing(ThinGrpc(each.daemon)) as client:
            request = api_pb2.SandboxListPageRequest()
            return milliseconds(lambda: client.call(CLIENT + "SandboxListPage", request))

    measures = {"start-up": start_up, "create to first result": Rig.time_start, "list": listing}
    for each in (new, old):
        each.client = each.new_client()
        rig.start(each.client)
    for work, measure in measures.items():
        rivals = {"old": partial(measure, old), NONE: partial(measure, new)}
        ours, alone = in_turn(bench.size(50, quick=5), rivals)
        yield Line(f"{count:,} past sandboxes: {work}", ours, alone, at_most=1.5)


def _time_search(url: str) -> float:
    statuses: list[int] = []
    elapsed = milliseconds(lambda: statuses.append(fetch(url)[0]))
    assert statuses == [200]
    return elapsed


def _multiply_record(database: Path, count: int) -> None:
    """Copies a real record under new ids: running that many would take a quarter of an hour."""
    with closing(sqlite3.connect(database, timeout=30)) as db:
        with db:
            [model] = db.execute("SELECT min(number) FROM records WHERE ended").fetchone()
            [last] = db.execute("SELECT max(number) FROM records").fetchone()
            db.execute(
                """
                WITH RECURSIVE numbers(n) AS (SELECT 1 UNION SELECT n + 1 FROM numbers WHERE n < ?)
                INSERT INTO records
                SELECT NULL, id || n, daemon, created_at - n, role, parent_id, app_id, app,
                    'case-' || n, char(10) || 'task=' || n || char(10), state, ended,
                    n % 1000 = 0, denied, raised, 0, replace(body, id, id || n)
                FROM (SELECT * FROM records WHERE number = ?), numbers
                """,
                [count, model],
            )
            db.execute(
                """
                INSERT INTO record_execs SELECT number, position, part.body
                FROM records, record_execs part WHERE number > ? AND record = ?
                """,
                [last, model],
            )
            db.execute(
                """
                WITH positions(n) AS (VALUES (1), (2), (3))
                INSERT INTO record_commands
                SELECT number, n, 'python -m pytest tests/test_' || number || '.py'
                FROM records, positions WHERE number > ?
                """,
                [last],
            )
        assert db.execute("SELECT count(*) FROM records").fetchone()[0] > count
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def search(bench: Bench) -> Iterator[Line]:
    """Each is a whole page of the dashboard, with its counts by cause."""
    count, ours = bench.size(100_000, quick=1000), Rig(bench)
    ours.time_start()
    _multiply_record(ours.host.home / "state.db", count)
    queries = {
        "no filter": "",
        "failures": "?state=failures",
        "the oldest one's tag": f"?tag=task%3D{count}",
        "the oldest one's name": f"?q=case-{count}",
        "a command of each": "?q=pytest",
        "a word that none has": "?q=absent",
    }
    dashboard = address(ours.daemon)
    rivals = {name: partial(_time_search, dashboard + query) for name, query in queries.items()}
    for figure in in_turn(bench.size(20, quick=2), rivals):
        yield Line(f"{count:,} records, search: {figure.name}", figure, at_most=200)


def keeping(bench: Bench) -> Iterator[Line]:
    """Output cannot go unkept, so the other side's command prints nothing."""
    loud, silent = Rig(bench, "--keep", "all"), Rig(bench, "--keep", "none")
    commands = {loud: ("echo", "x" * 1000), silent: ("echo", "-n", "")}

    def time_exec(each: Rig, sandbox_id: str) -> float:
        return milliseconds(lambda: each.client.exec(sandbox_id, *commands[each]))

    def time_start(each: Rig) -> float:
        started: list[str] = []
        elapsed = milliseconds(lambda: started.append(each.client.create()))
        elapsed += time_exec(each, started[0])
        each.client.terminate(started[0])
        return elapsed

    probes = {each: each.client.create() for each in commands}
    measures = {
        "create to first result": time_start,
        "exec": lambda each: time_exec(each, probes[each]),
    }
    for work, measure in measures.items():
        rivals = {"kept": partial(measure, loud), "nothing to keep": partial(measure, silent)}
        ours, other = in_turn(bench.size(100, quick=5), rivals)
        yield Line(f"Output and files kept: {work}", ours, other, at_most=1.1)

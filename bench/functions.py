"""What a function call costs, warm and cold."""

import time
from collections.abc import Iterator

import modal

from frame import Bench, Line, in_turn, milliseconds
from support import BUILD_DIR, Host

IMPORT = ["python", "-c", "import modal._container_entrypoint"]


def calls(bench: Bench) -> Iterator[Line]:
    host = bench.cleanup.enter_context(Host(home=BUILD_DIR / "home"))
    host.serve("--fresh")
    app = modal.App()

    @app.function(serialized=True, scaledown_window=600)
    def warm() -> str:
        import os

        return os.environ["MODAL_TASK_ID"]

    @app.function(serialized=True, single_use_containers=True)
    def cold() -> None:
        pass

    bench.cleanup.enter_context(app.run())
    # The rivals run in the function's own container, so both sides have the same files.
    container = modal.Sandbox.from_id(warm.remote().replace("ta-", "sb-"))

    def time_exec(*command: str) -> float:
        codes: list[int] = []
        elapsed = milliseconds(lambda: codes.append(container.exec(*command).wait()))
        assert codes == [0]
        return elapsed

    def time_cold() -> float:
        elapsed = milliseconds(cold.remote)
        # Its interpreter is still exiting, which would be charged to the rival.
        time.sleep(0.5)
        return elapsed

    call, round_trip = in_turn(
        bench.size(100, quick=5),
        {".remote()": lambda: milliseconds(warm.remote), "SDK exec": lambda: time_exec("true")},
    )
    yield Line("A warm function call", call, round_trip, at_most=2)
    call, entrypoint = in_turn(
        bench.size(15, quick=1),
        {".remote()": time_cold, "importing the entrypoint": lambda: time_exec(*IMPORT)},
    )
    yield Line("A cold function call", call, entrypoint, at_most=1.5)

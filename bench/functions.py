"""What a function call costs, warm and cold, and a web request."""

import http.client
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import modal

from frame import Bench, Line, in_turn, milliseconds
from support import BUILD_DIR, Host
from support.functions import trusting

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


def web(bench: Bench) -> Iterator[Line]:
    host = bench.cleanup.enter_context(Host(home=BUILD_DIR / "home"))
    daemon = host.serve("--fresh")
    app = modal.App()

    @app.function(serialized=True)
    def plain() -> str:
        return "ok"

    @app.function(serialized=True)
    @modal.asgi_app()
    def endpoint() -> Callable[..., Awaitable[None]]:
        async def answer(scope: Any, _: Any, send: Any) -> None:
            if scope["type"] == "http":
                await send({"type": "http.response.start", "status": 200})
                await send({"type": "http.response.body", "body": b"ok"})

        return answer

    bench.cleanup.enter_context(app.run())
    address = str(endpoint.get_web_url()).removeprefix("https://")
    # It stays open between requests, as the SDK's own connection does.
    connection = http.client.HTTPSConnection(address, context=trusting(daemon))

    def get() -> None:
        connection.request("GET", "/")
        assert connection.getresponse().read() == b"ok"

    request, call = in_turn(
        bench.size(100, quick=5),
        {"GET": lambda: milliseconds(get), ".remote()": lambda: milliseconds(plain.remote)},
    )
    yield Line("A warm web request", request, call, at_most=2)

"""A daemon, a thin client and the peers, set up the same way for every row."""

from typing import Any

import modal

from frame import Bench, milliseconds
from peers import TRUE, Peers
from support import BUSYBOX, Daemon, Host
from support.thin import ThinGateway


class Rig:
    def __init__(self, bench: Bench, *options: str, gvisor: bool = False):
        self._bench = bench
        self.host = bench.cleanup.enter_context(Host())
        if gvisor:
            self.host.use_gvisor()
        self.peers = Peers(self.host.folder, bench.cleanup)
        self.daemon: Daemon = self.host.serve("--pids-limit", 256, *options)
        self.client = self.new_client()

    def new_client(self) -> ThinGateway:
        client = ThinGateway(self.daemon)
        self._bench.cleanup.callback(client.close)
        return client

    def time_start(self) -> float:
        """From create to the first command's result."""
        started: list[str] = []
        elapsed = milliseconds(lambda: started.append(start(self.client)))
        self.client.terminate(started[0])
        return elapsed

    def time_exec(self, sandbox_id: str) -> float:
        return milliseconds(lambda: self.client.exec(sandbox_id, TRUE))


def start(client: ThinGateway) -> str:
    sandbox_id = client.create()
    client.exec(sandbox_id, TRUE)
    return sandbox_id


class SdkStarts:
    """The same as `Rig.time_start`, through the Python SDK and against the newest daemon."""

    def __init__(self) -> None:
        self._app = modal.App.lookup("bench", create_if_missing=True)
        self._image = modal.Image.from_registry(BUSYBOX).build(self._app)

    def time_start(self) -> float:
        started: list[Any] = []
        elapsed = milliseconds(lambda: started.append(self._start()))
        started[0].terminate(wait=True)
        return elapsed

    def _start(self) -> modal.Sandbox:
        limits: dict[str, Any] = {"memory": (128, 256), "cpu": (1, 2)}
        sandbox = modal.Sandbox.create(app=self._app, image=self._image, **limits)
        assert sandbox.exec(TRUE).wait() == 0
        return sandbox

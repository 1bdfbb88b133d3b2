"""A plain HTTP client of the gateway."""

import requests

from support.busybox import BUSYBOX
from support.daemon import Daemon


class Gateway:
    """As a context manager, it terminates the sandboxes that it made."""

    def __init__(self, daemon: Daemon):
        self.url = daemon.variables["SANDLOT_GATEWAY_URL"]
        self._created: list[str] = []

    def __enter__(self) -> "Gateway":
        return self

    def __exit__(self, *_) -> None:
        for sandbox_id in self._created:
            self.ok("terminate", sandbox_id=sandbox_id)

    def post(self, route: str, **body) -> requests.Response:
        return requests.post(f"{self.url}/sandbox/{route}", json=body)

    def ok(self, route: str, **body) -> dict:
        reply = self.post(route, **body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def create(self, **options) -> str:
        self._created.append(self.ok("create", **{"image": BUSYBOX} | options)["sandbox_id"])
        return self._created[-1]

    def exec(self, sandbox_id: str, command: str | list[str], **options) -> dict:
        return self.ok("exec", sandbox_id=sandbox_id, command=command, **options)


def error_of(reply: requests.Response, status: int) -> dict[str, str]:
    assert reply.status_code == status, reply.text
    return reply.json()["error"]

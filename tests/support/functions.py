"""Apps with functions, from tests/programs."""

import contextlib
import http.client
import importlib.util
import json
import ssl
import sys
import urllib.parse
from collections.abc import Iterator
from types import ModuleType

from support.environment import REPO

PROGRAMS = REPO / "tests/programs"


def load(name: str) -> ModuleType:
    """Import a program afresh, so that its handles belong to no daemon yet."""
    spec = importlib.util.spec_from_file_location(name, PROGRAMS / f"{name}.py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def running(daemon, name: str) -> Iterator[ModuleType]:
    """A program's app, running on this daemon."""
    daemon.use()
    module = load(name)
    with module.app.run():
        yield module
        daemon.use()


def fetch_dependencies(daemon) -> None:
    """The first function of a home needs the network, for the packages that the SDK imports."""
    with running(daemon, "sample_functions"):
        pass


def trusting(daemon) -> ssl.SSLContext:
    """What a client with the daemon's variables trusts."""
    return ssl.create_default_context(cafile=daemon.variables["SSL_CERT_FILE"])


def fetch(daemon, url: str, method: str = "GET", **options) -> http.client.HTTPResponse:
    """A request to a web endpoint or a tunnel. The options are those of `http.client`."""
    parts = urllib.parse.urlsplit(url)
    assert parts.hostname.startswith("127."), url
    connection = http.client.HTTPSConnection(parts.netloc, context=trusting(daemon), timeout=90)
    connection.request(method, f"{parts.path or '/'}?{parts.query}".rstrip("?"), **options)
    response = connection.getresponse()
    # The response keeps the socket open until it is closed itself.
    if connection.sock:
        connection.sock.close()
    return response


def containers_of(daemon, function) -> list[dict]:
    """The records of a function's containers."""
    listed = json.loads(daemon.cli("ps", "--all", "--json").out)
    return [each for each in listed if each["function_id"] == function.object_id]

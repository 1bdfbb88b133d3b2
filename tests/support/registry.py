"""A real registry on loopback, images that umoci and skopeo make, and a front that misbehaves."""

import contextlib
import hashlib
import http.client
import json
import os
import socket
import ssl
import subprocess
import threading
import urllib.request
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from support.busybox import busybox_tar
from support.environment import base_env
from support.processes import run, wait_until

USER, PASSWORD = "tester", "open sesame"
_HTPASSWD = f"{USER}:$2y$04$Yqhn5esOmEh74L9hrcZe7OD5UIrQI6w8UUcp2Zwbky86tO6UKILuy"
OCI_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
OCI_INDEX = "application/vnd.oci.image.index.v1+json"
DOCKER_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def tool(*command: object) -> str:
    return run(command, env=base_env() | {"no_proxy": "127.0.0.1"}).out


def skopeo_copy(*arguments: object) -> None:
    tool("skopeo", "--insecure-policy", "copy", "--quiet", *arguments)


class Layout:
    """An image in an OCI layout, made by umoci. It starts as busybox."""

    def __init__(self, folder: Path):
        self.folder = folder
        self.image = f"{folder}/layout:latest"
        self.source = f"oci:{self.image}"
        self._rootless = ["--rootless"] * (os.geteuid() != 0)
        tool("umoci", "init", "--layout", folder / "layout")
        tool("umoci", "new", "--image", self.image)
        self.add_layer(busybox_tar())

    def add_layer(self, tar: bytes) -> "Layout":
        (self.folder / "layer.tar").write_bytes(tar)
        tool("umoci", "raw", "add-layer", "--image", self.image, self.folder / "layer.tar")
        return self

    def insert(self, *arguments: object) -> None:
        tool("umoci", "insert", *self._rootless, "--image", self.image, *arguments)

    def configure(self, *options: str) -> None:
        tool("umoci", "config", "--image", self.image, *options)

    def unpack(self, name: str) -> Path:
        tool("umoci", "unpack", *self._rootless, "--image", self.image, self.folder / name)
        return self.folder / name / "rootfs"

    def repack(self, name: str) -> None:
        tool("umoci", "repack", "--image", self.image, self.folder / name)


class Registry:
    """Debian's docker-registry. As a context manager, it runs."""

    def __init__(self, folder: Path, *, password: bool = False):
        # Bound and never listening, this keeps the port ours while the registry is stopped.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.port = self._reservation.getsockname()[1]
        self.host = f"127.0.0.1:{self.port}"
        self._login = ["--dest-creds", f"{USER}:{PASSWORD}"] * password
        settings = {
            "version": "0.1",
            "log": {"level": "error", "accesslog": {"disabled": True}},
            "storage": {"filesystem": {"rootdirectory": str(folder / "storage")}},
            "http": {"addr": self.host},
        }
        if password:
            (folder / "htpasswd").write_text(_HTPASSWD + "\n")
            settings["auth"] = {"htpasswd": {"realm": "test", "path": str(folder / "htpasswd")}}
        self._settings = folder / "registry.yml"
        self._settings.write_text(json.dumps(settings))

    def __enter__(self) -> "Registry":
        self.start()
        return self

    def __exit__(self, *_) -> None:
        self.stop()
        self._reservation.close()

    def start(self) -> None:
        command = ["setpriv", "--pdeathsig=KILL", "docker-registry", "serve", self._settings]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        wait_until(self._listens, "the registry to start")

    def _listens(self) -> bool:
        assert self._process.poll() is None, "the registry did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def push(self, source: str, name: str, *options: str) -> str:
        """Copy an image here with skopeo. Returns its full name."""
        target = f"{self.host}/{name}"
        skopeo_copy("--dest-tls-verify=false", *self._login, *options, source, f"docker://{target}")
        return target

    def _manifest_url(self, name: str) -> str:
        return f"http://{self.host}/v2/{name.replace(':', '/manifests/')}"

    def manifest(self, name: str) -> bytes:
        accept = {"Accept": f"{OCI_MANIFEST}, {DOCKER_MANIFEST}"}
        with _DIRECT.open(urllib.request.Request(self._manifest_url(name), None, accept)) as reply:
            return reply.read()

    def push_index(self, name: str, by_architecture: dict[str, str]) -> str:
        """Join images of one repository into a multi-platform index."""
        entries = [
            {
                "mediaType": OCI_MANIFEST,
                "digest": digest_of(manifest := self.manifest(image)),
                "size": len(manifest),
                "platform": {"os": "linux", "architecture": architecture},
            }
            for architecture, image in by_architecture.items()
        ]
        index = json.dumps({"schemaVersion": 2, "mediaType": OCI_INDEX, "manifests": entries})
        request = urllib.request.Request(
            self._manifest_url(name), index.encode(), {"Content-Type": OCI_INDEX}, method="PUT"
        )
        _DIRECT.open(request).close()
        return f"{self.host}/{name}"


def digest_of(content: bytes) -> str:
    return "sha256:" + hashlib.sha256(content).hexdigest()


class Exchange(BaseHTTPRequestHandler):
    """One request to a `Front`."""

    def do_GET(self) -> None:
        self.server.paths.append(self.path)
        with contextlib.suppress(ConnectionError):  # The client was killed.
            self.server.answer(self)

    do_HEAD = do_POST = do_GET

    def reply(self, status: int, body: bytes = b"", headers: dict | None = None) -> None:
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def pass_to(self, registry: Registry, change: Callable[[bytes], bytes] = bytes) -> None:
        """Answer as the registry does. `change` alters the body, but not its stated length."""
        with contextlib.closing(http.client.HTTPConnection(registry.host)) as upstream:
            upstream.request("GET", self.path, headers={"Accept": self.headers["Accept"]})
            reply = upstream.getresponse()
            self.reply(reply.status, change(reply.read()), dict(reply.headers))

    def log_message(self, *_) -> None:
        pass


@contextlib.contextmanager
def front(
    answer: Callable[[Exchange], None], tls: ssl.SSLContext | None = None, *, start: bool = True
):
    """An HTTP server on loopback. It has a `host`, and the `paths` that were asked for."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Exchange) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.answer, server.paths = answer, []
        server.host = f"127.0.0.1:{server.server_port}"
        server.start = threading.Thread(
            target=server.serve_forever, args=(0.01,), daemon=True
        ).start
        if start:
            server.start()
        try:
            yield server
        finally:
            server.shutdown()

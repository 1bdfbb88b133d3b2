"""What Docker pulls inside a sandbox, and what its containers fetch, is recorded and replayed."""

import socket

import pytest

from support import Host, sh
from support.certificates import self_signed
from support.docker import build_stand_in, start_docker
from support.mocks import Mocks
from support.registry import Layout, Registry
from support.world import PUBLIC, World, join, serving

# The first test to need Docker's stand-in builds it.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

RUN = "docker run --rm allowed.test:5000/tools wget -qO- http://allowed.test/"


def test_a_pull_and_a_containers_request_are_replayed(python_host, tmp_path):
    build_stand_in(python_host)
    certificate, recording = tmp_path / "registry.pem", tmp_path / "recording"
    tls = self_signed(certificate, ["DNS:allowed.test"])
    with (
        World() as world,
        Host(home=python_host.home, busybox=False, wrap=world.host.wrap) as host,
    ):
        mocks = Mocks(world)
        host.env["SSL_CERT_FILE"] = str(certificate)

        def output(*options: object) -> str:
            daemon = world.serve(host, "--fresh", "--allow-nesting", *options)
            text = sh(start_docker(daemon), RUN).out
            daemon.stop()
            return text

        def front(client: socket.socket) -> None:
            with tls.wrap_socket(client, server_side=True) as secure:
                join(secure, socket.create_connection(("127.0.0.1", registry.port)))

        with Registry(tmp_path) as registry, serving(world.outside.listen(PUBLIC, 5000), front):
            registry.push(Layout(tmp_path).source, "tools")
            assert output("--record", recording) == PUBLIC
        mocks.reset()
        assert output("--replay", recording) == PUBLIC
        assert mocks.seen == mocks.asked == []

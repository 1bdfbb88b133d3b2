"""Tunnels, as their clients on the host see them."""

import contextlib
import json
import random
import resource
import socket
import ssl
import sys
from pathlib import Path

import pytest
from modal.exception import InvalidError, UnimplementedError

from support import BUSYBOX, covers, refuses, run, sh, wait_until
from support.mocks import GREETER_PORT, relay_to, wait_for_listener
from support.web import answer_http2, mirroring
from support.world import PUBLIC, serving

pytestmark = pytest.mark.filterwarnings("ignore::modal.exception.DeprecationError")

CLIENTS = Path(__file__).with_name("clients.py")
MAX_CONNECTIONS = 1024


def serve(daemon, *command, **ports):
    sb = daemon.create(*command, **ports)
    wait_for_listener(sb, 8080)
    return sb, sb.tunnels()[8080]


def saying(word):
    return ["nc", "-ll", "-p", "8080", "-e", "echo", word]


def secure(daemon, world, tunnel) -> ssl.SSLSocket:
    context = ssl.create_default_context(cafile=daemon.variables["SANDLOT_CA_FILE"])
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    return context.wrap_socket(world.host.connect(*tunnel.tls_socket), server_hostname=tunnel.host)


def read_all(connection: socket.socket) -> bytes:
    with connection, connection.makefile("rb") as stream:
        return stream.read()


@covers("Sandbox.tunnels", "Sandbox.create(encrypted_ports=)", evidence="tested docs")
def test_sandboxes_share_a_port_and_each_has_its_own_tunnel(daemon, world):
    tunnels = {word: serve(daemon, *saying(word), encrypted_ports=[8080])[1] for word in "abc"}
    for word, tunnel in tunnels.items():
        assert tunnel.url.startswith("https://127.")
        assert read_all(secure(daemon, world, tunnel)) == f"{word}\n".encode()


@covers("Sandbox.create(unencrypted_ports=)", evidence="tested sdk")
def test_an_unencrypted_port_has_raw_tcp_and_tls_too(daemon, world):
    _, tunnel = serve(daemon, *relay_to(PUBLIC, GREETER_PORT), unencrypted_ports=[8080])
    data = random.Random(1).randbytes(50_000)
    raw = world.host.connect(*tunnel.tcp_socket)
    raw.sendall(data)
    raw.shutdown(socket.SHUT_WR)
    assert read_all(raw) == f"{PUBLIC}\n".encode() + data + b"bye\n"
    with secure(daemon, world, tunnel) as connection:
        assert connection.recv(100) == f"{PUBLIC}\n".encode()


@covers("Sandbox.create(h2_ports=)", evidence="tested docs")
def test_an_h2_port_offers_http2(daemon, world):
    listener = world.outside.listen(PUBLIC)
    with serving(listener, answer_http2):
        _, tunnel = serve(daemon, *relay_to(*listener.getsockname()), h2_ports=[8080])
        curl = ["curl", "-sS", "--noproxy", "*", "-w", " %{http_version}", tunnel.url]
        assert daemon.run(*world.host.wrap, *curl).out == "over h2 2"


@covers("Sandbox.tunnels", evidence="unknown")
def test_a_tunnel_closes_connections_until_a_server_listens_and_ends_with_its_sandbox(
    daemon, world
):
    sb = daemon.create(unencrypted_ports=[8080])
    tunnel = sb.tunnels()[8080]
    assert read_all(world.host.connect(*tunnel.tcp_socket)) == b""
    assert read_all(secure(daemon, world, tunnel)) == b""
    sb.exec(*saying("up"))
    wait_for_listener(sb, 8080)
    assert read_all(world.host.connect(*tunnel.tcp_socket)) == b"up\n"

    def is_refused() -> bool:
        with world.host.new_socket() as probe:
            return probe.connect_ex(tunnel.tcp_socket) != 0

    sb.terminate(wait=True)
    wait_until(is_refused, "the tunnel to close")


def test_an_allowlist_does_not_close_tunnels(daemon, world):
    _, tunnel = serve(daemon, *saying("in"), encrypted_ports=[8080], outbound_cidr_allowlist=[])
    assert read_all(secure(daemon, world, tunnel)) == b"in\n"


def test_tunnels_take_port_443_where_they_can(daemon, world):
    tunnel = daemon.create(encrypted_ports=[8080]).tunnels()[8080]
    assert (tunnel.port == 443) == (daemon.identity == "root")


def test_many_tunnels_each_have_an_address(daemon, world):
    ports = range(8041, 8081)
    sb, _ = serve(daemon, *saying("last"), encrypted_ports=ports)
    tunnels = sb.tunnels()
    assert len({tunnel.tls_socket for tunnel in tunnels.values()}) == len(ports)
    assert read_all(secure(daemon, world, tunnels[8080])) == b"last\n"


def test_an_ended_sandboxs_address_is_not_given_to_the_next_ones(daemon):
    hosts = []
    for _ in range(4):
        sb = daemon.create(encrypted_ports=range(8001, 8101))
        hosts += [tunnel.host for tunnel in sb.tunnels().values()]
        sb.terminate(wait=True)
    assert len(set(hosts)) == 400


@pytest.mark.slow
def test_connections_into_a_sandbox_are_capped(daemon, world):
    # Each connection waits for its TLS handshake.
    _, tunnel = serve(daemon, *saying("in"), unencrypted_ports=[8080])
    _, neighbour = serve(daemon, *saying("next door"), unencrypted_ports=[8080])

    def answer(tunnel) -> bytes:
        try:
            return read_all(world.host.connect(*tunnel.tcp_socket))
        except ConnectionResetError:
            return b""

    def is_full() -> bool:
        # An earlier probe may have kept one of the held connections out.
        with contextlib.suppress(ConnectionResetError):
            held.append(world.host.connect(*tunnel.tls_socket))
        return answer(tunnel) == b""

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    held = [world.host.connect(*tunnel.tls_socket) for _ in range(MAX_CONNECTIONS - 1)]
    assert answer(tunnel) == b"in\n"
    wait_until(is_full, "the cap")
    assert answer(neighbour) == b"next door\n"
    for connection in held:
        connection.close()
    wait_until(lambda: answer(tunnel) == b"in\n", "room for a connection")


@refuses("Sandbox.create(_experimental_h3_ports=)")
def test_bad_ports_are_refused(daemon):
    for options, message in [
        ({"encrypted_ports": [0]}, "Invalid port: 0"),
        ({"encrypted_ports": [65536]}, "Invalid port: 65536"),
        ({"encrypted_ports": [80], "unencrypted_ports": [80]}, "Port 80 is listed more than once"),
        ({"encrypted_ports": range(1, 102)}, "101 open ports.*100"),
    ]:
        with pytest.raises(InvalidError, match=message):
            daemon.create(**options)
    with pytest.raises(UnimplementedError, match="h3_ports"):
        daemon.create(_experimental_h3_ports=[443])


def test_a_tunnel_leads_only_to_its_own_port(daemon, world):
    sb, _ = serve(daemon, *saying("private"), encrypted_ports=[9090, 8080])
    assert sh(sb, "nc 127.0.0.1 8080").out == "private\n"
    assert read_all(secure(daemon, world, sb.tunnels()[9090])) == b""


@pytest.mark.parametrize(
    "proxied",
    [pytest.param(False, id="direct"), pytest.param(True, id="proxied", marks=pytest.mark.slow)],
)
def test_common_clients_trust_tunnels_and_what_they_trusted_before(world, mocks, proxied):
    listener = world.outside.listen(PUBLIC)
    with world.new_host() as host, mirroring(listener):
        roots = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
        env = dict.fromkeys(roots, str(mocks.certificate))
        if proxied:
            # Nothing listens there, so a client that takes the proxy fails.
            env |= {"https_proxy": f"http://{PUBLIC}:3128", "no_proxy": "allowed.test"}
        script = [sys.executable, CLIENTS, BUSYBOX, *relay_to(*listener.getsockname())]
        replies = json.loads(host.cli("run", "--", *script, env=env).out)
    assert replies.pop("websocket") == "echo"
    assert set(replies) == {"urllib", "requests", "httpx", "aiohttp", "curl", "node"}
    for client, (through_tunnel, elsewhere) in replies.items():
        assert (json.loads(through_tunnel)["target"], elsewhere) == ("/", PUBLIC), client


def test_the_authority_cannot_sign_for_another_name(daemon, tmp_path):
    stored = json.loads((daemon.home / "ca/authority.json").read_text())
    (tmp_path / "ca.key").write_text(stored["key"])
    authority = daemon.variables["SANDLOT_CA_FILE"]

    def verdict(name: str) -> str:
        issue = "openssl req -x509 -nodes -subj /CN=leaf -newkey ec -pkeyopt group:P-256"
        issue += f" -keyout leaf.key -out leaf.pem -CAkey ca.key -addext subjectAltName={name}"
        run([*issue.split(), "-CA", authority], env=daemon.env, cwd=tmp_path)
        verify = ["openssl", "verify", "-CAfile", authority, "leaf.pem"]
        result = run(verify, env=daemon.env, cwd=tmp_path, check=False)
        return result.out + result.err

    assert "leaf.pem: OK" in verdict("IP:127.77.0.1")
    for name in ("DNS:allowed.test", f"IP:{PUBLIC}"):
        assert "permitted subtree violation" in verdict(name), name

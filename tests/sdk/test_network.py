"""The network calls as each SDK version makes them, with no traffic beyond loopback.

tests/network has the rules themselves.
"""

import socket
import ssl
import urllib.error
import urllib.request

import modal
import pytest
from modal.exception import InvalidError, SandboxTimeoutError

from support import SDK_VERSION, covers, sh
from support.mocks import wait_for_listener

pytestmark = pytest.mark.filterwarnings("ignore::modal.exception.DeprecationError")

SERVER = ["sh", "-c", "echo served > /tmp/index.html; exec httpd -f -p 8080 -h /tmp"]


def serve(daemon, **options):
    sb = daemon.create(*SERVER, **options)
    wait_for_listener(sb, 8080)
    return sb


def get(daemon, url: str, **headers: str) -> bytes:
    context = ssl.create_default_context(cafile=daemon.variables["SANDLOT_CA_FILE"])
    handlers = urllib.request.HTTPSHandler(context=context), urllib.request.ProxyHandler({})
    request = urllib.request.Request(url, headers=headers)
    with urllib.request.build_opener(*handlers).open(request) as reply:
        return reply.read()


@covers("Sandbox.tunnels", "Sandbox.create(unencrypted_ports=)", evidence="tested sdk")
def test_tunnels_are_listed_by_port_and_carry_requests(daemon):
    sb = serve(daemon, unencrypted_ports=[8080], encrypted_ports=[81], h2_ports=[82])
    tunnels = modal.Sandbox.from_id(sb.object_id).tunnels()
    assert tunnels == sb.tunnels() and set(tunnels) == {8080, 81, 82}
    assert get(daemon, tunnels[8080].url) == b"served\n"
    with socket.create_connection(tunnels[8080].tcp_socket) as raw, raw.makefile("rb") as reply:
        raw.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert reply.read().endswith(b"served\n")
    with pytest.raises(InvalidError, match="unencrypted"):
        _ = tunnels[81].tcp_socket


@covers("Sandbox.tunnels", evidence="sdk")
def test_a_sandbox_without_open_ports_has_no_tunnels(sb):
    assert sb.tunnels() == {}


@covers("Sandbox.tunnels", evidence="sdk")
def test_tunnels_time_out_while_the_sandbox_waits_to_start(host):
    daemon = host.serve("--faults", host.write("slow.toml", '[[rule]]\ndelay_start = "1h"\n'))
    with pytest.raises(SandboxTimeoutError):
        daemon.create(encrypted_ports=[8080]).tunnels(timeout=1)


@covers("Sandbox.create_connect_token", evidence="docs sdk")
def test_a_connect_token_opens_port_8080(daemon):
    grant = serve(daemon).create_connect_token()
    assert get(daemon, grant.url, Authorization=f"Bearer {grant.token}") == b"served\n"
    with pytest.raises(urllib.error.HTTPError, match="401"):
        get(daemon, grant.url)


@covers("Sandbox.create(block_network=)", "Sandbox.create(cidr_allowlist=)", evidence="docs sdk")
def test_blocking_and_an_empty_list_close_what_is_otherwise_open(host):
    allowlist = "outbound_cidr_allowlist" if SDK_VERSION >= (1, 4, 3) else "cidr_allowlist"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        daemon = host.serve("--allow-host", port)
        probe = f"nc host.sandlot.internal {port} -e true"
        for options in ({"block_network": True}, {allowlist: []}):
            assert "refused" in sh(daemon.create(**options), probe, check=False).err
        assert sh(daemon.create(), probe).code == 0

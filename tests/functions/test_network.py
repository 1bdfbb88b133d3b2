"""What a function reaches of tunnels and mocks."""

import modal

from support import BUSYBOX
from support.functions import fetch_dependencies, load
from support.site import ALPHABET, Site

SERVER = ["sh", "-c", "echo healthy > /index.html; exec httpd -f -p 8080 -h /"]
FETCH = """
import urllib.request

def fetch(url):
    try:
        return urllib.request.urlopen(url).read().decode()
    except OSError as error:
        return str(error)

image = modal.Image.from_id(image_id)
probe = modal.Probe.with_tcp(8080)
own = modal.Sandbox.create(*server, image=image, encrypted_ports=[8080], readiness_probe=probe)
own.wait_until_ready()
result = [fetch(url) for url in (own.tunnels()[8080].url, other, "https://api.example.com/file")]
own.terminate()
"""


def test_offline_a_function_fetches_its_own_sandboxs_tunnel_and_a_mock_but_no_other(
    python_host, shared_python_daemon
):
    fetch_dependencies(shared_python_daemon)
    with Site().on_loopback() as port:
        daemon = python_host.serve("--fresh", "--offline", f"--mock=api.example.com={port}")
        image = modal.Image.from_registry(BUSYBOX).build(daemon.app())
        other = daemon.create(*SERVER, encrypted_ports=[8080]).tunnels()[8080].url
        with (samples := load("sample_functions")).app.run():
            texts = samples.run.remote(FETCH, image_id=image.object_id, server=SERVER, other=other)
        daemon.stop()
    assert texts[0] == "healthy\n" and texts[2] == ALPHABET.decode()
    assert "reset" in texts[1] or "EOF" in texts[1]

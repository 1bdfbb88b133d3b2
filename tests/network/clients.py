"""Under `sandlot run`: clients.py IMAGE COMMAND... fetches from a tunnel with each common client.

None of them is told anything about certificates or proxies.
"""

import asyncio
import json
import subprocess
import sys
import urllib.request

import aiohttp
import httpx
import modal
import requests


def with_urllib(url):
    with urllib.request.urlopen(url) as reply:
        return reply.read().decode()


async def with_aiohttp(url):
    async with aiohttp.ClientSession(trust_env=True) as session, session.get(url) as reply:
        return await reply.text()


async def echo(url):
    async with aiohttp.ClientSession() as session, session.ws_connect(url) as websocket:
        await websocket.send_str("echo")
        return await websocket.receive_str()


def with_command(*command):
    return lambda url: subprocess.check_output([*command, url], text=True)


NODE = "fetch(process.argv[1]).then(r => r.text()).then(text => process.stdout.write(text))"
CLIENTS = {
    "urllib": with_urllib,
    "requests": lambda url: requests.get(url).text,
    "httpx": lambda url: httpx.get(url).text,
    "aiohttp": lambda url: asyncio.run(with_aiohttp(url)),
    "curl": with_command("curl", "-sS"),
    "node": with_command("node", "-e", NODE),
}

sandbox = modal.Sandbox.create(
    *sys.argv[2:],
    app=modal.App.lookup("clients", create_if_missing=True),
    image=modal.Image.from_registry(sys.argv[1]),
    encrypted_ports=[8080],
    readiness_probe=modal.Probe.with_tcp(8080),
)
sandbox.wait_until_ready()
urls = [sandbox.tunnels()[8080].url, "https://allowed.test/"]
replies = {name: [fetch(url) for url in urls] for name, fetch in CLIENTS.items()}
print(json.dumps(replies | {"websocket": asyncio.run(echo(urls[0]))}))
sandbox.terminate()

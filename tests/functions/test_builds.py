"""A build that a function's container asks for is as untrusted as that container."""

import json

import pytest

from support import BUSYBOX, Host
from support.world import PRIVATE, World

PROGRAM = f"""
import json, uuid, modal

app = modal.App("outer")

def build(step):
    image = modal.Image.from_registry({BUSYBOX!r}).run_commands(f"{{step}} # {{uuid.uuid4()}}")
    try:
        image.build(modal.App.lookup("inner", create_if_missing=True))
    except modal.exception.Error as error:
        return str(error)
    return "built"

inside = app.function(block_network=True)(build)

if __name__ == "__main__":
    steps = {{
        "private": "nc -w 5 {PRIVATE} 8002 -e true",
        "mirror": "nc -w 5 {PRIVATE} 8001 -e true",
        "password": "echo $PIP_INDEX_URL | grep hunter[2]",
        "disk": "dd if=/dev/zero of=/large bs=1M count=40",
        "pids": "for n in $(seq 100); do sleep 600 & done",
    }}
    with app.run():
        print(json.dumps({{name: [build(it), inside.remote(it)] for name, it in steps.items()}}))
"""


@pytest.mark.slow
def test_its_steps_get_the_limits_no_password_and_no_private_address(python_host, samples):
    """`samples` has put the SDK into the default image, which needs the real network."""
    mirror = {"PIP_INDEX_URL": f"http://user:hunter2@{PRIVATE}:8001/simple"}
    with (
        World() as world,
        world.outside.listen(PRIVATE, 8001),
        world.outside.listen(PRIVATE, 8002),
        Host(home=python_host.home, busybox=False, wrap=world.host.wrap, env=mirror) as host,
    ):
        flags = ["--fresh", "--pids-limit", 64, "--disk-limit", "32MiB"]
        outcomes = json.loads(host.run_python(PROGRAM, *flags).out.splitlines()[-1])
    assert {by_owner for by_owner, _ in outcomes.values()} == {"built"}
    assert [name for name, (_, by_function) in outcomes.items() if by_function == "built"] == [
        "mirror"
    ]
    assert "No space left on device" in outcomes["disk"][1]
    assert "--pids-limit" in outcomes["pids"][1]

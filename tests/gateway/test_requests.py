"""Credentials, and bodies that are wrong or merely unusual."""

import json
import re
import sys

import pytest
import requests

from support import BUSYBOX, REPO
from support.gateway import error_of


@pytest.mark.parametrize("route", ["create", "exec", "status", "terminate"])
def test_bad_credentials_are_a_401(daemon, gateway, route):
    narrow = gateway.url.rsplit("/", 1)[1]
    for base, token in [
        (daemon.url, None),
        (daemon.url, "wrong"),
        (daemon.url, narrow),
        (gateway.url[:-1], None),
        (f"{daemon.url}/gateway/%FF", None),
    ]:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        reply = requests.post(f"{base}/sandbox/{route}", json={}, headers=headers)
        assert error_of(reply, 401)["code"] == "unauthenticated"


def test_the_root_takes_the_token_that_the_url_does_not_hold(daemon, gateway, box):
    secret = daemon.variables["MODAL_TOKEN_SECRET"]
    assert secret not in gateway.url
    headers = {"Authorization": f"bearer {secret}"}
    reply = requests.post(f"{daemon.url}/sandbox/status", json={"sandbox_id": box}, headers=headers)
    assert reply.json()["status"] == "running"


def test_a_wrong_route_or_method_is_named(gateway):
    assert "/sandbox/create" in error_of(gateway.post("start"), 404)["message"]
    assert "POST" in error_of(requests.get(f"{gateway.url}/sandbox/status"), 405)["message"]


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ({"timeout": 5}, "`timeout` must be a whole number"),
        ({"timeout": "60"}, "`timeout`"),
        ({"cpu": -1}, "`cpu`"),
        ({"cpu": [1, 2, 3]}, "`cpu`"),
        ({"cpu": 65}, "at most 64 cores"),
        ({"memory": [256, 128]}, "limit is below its request"),
        ({"memory": 1e30}, "`memory`"),
        ({"block_network": "yes"}, "true or false"),
        ({"imgae": "x"}, "Unknown field `imgae`. This route takes: image, timeout,"),
        ({"image": "no-such-image"}, "sandlot image import"),
        ({"image": "two\nlines"}, "two"),
    ],
)
def test_a_bad_create_names_the_cause(gateway, body, complaint):
    reply = gateway.post("create", **{"image": BUSYBOX} | body)
    assert complaint in error_of(reply, 400)["message"]


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ({"command": None}, "`command` is missing"),
        ({"command": []}, "empty"),
        ({"command": ["sleep", 1]}, "list of strings"),
        ({"command": "a\0b"}, "NUL"),
        ({"command": "x" * 300_000}, "256 KiB"),
        ({"timeout": 0}, "above 0"),
        ({"workdir": "tmp"}, "absolute"),
        ({"env": {"A": 1}}, "values are strings"),
        ({"env": {"A=B": ""}}, "Invalid environment variable"),
    ],
)
def test_a_bad_exec_names_the_cause(gateway, box, body, complaint):
    reply = gateway.post("exec", **{"sandbox_id": box, "command": "true"} | body)
    assert complaint in error_of(reply, 400)["message"]


@pytest.mark.parametrize("body", [b"{", b"[]", b"null", b"\xff", b"[" * 5000], ids=range(5))
def test_a_body_that_is_no_json_object_is_a_400(gateway, body):
    reply = requests.post(f"{gateway.url}/sandbox/status", data=body)
    assert "JSON" in error_of(reply, 400)["message"]


def test_a_body_past_the_limit_is_a_413(gateway, box):
    reply = gateway.post("exec", sandbox_id=box, command="true", stdin="x" * (20 << 20))
    assert "8 MiB" in error_of(reply, 413)["message"]


def test_a_body_may_be_saved_on_windows_and_sent_as_a_form(gateway, box):
    text = json.dumps({"sandbox_id": box, "command": "echo hi", "env": None}, indent=1)
    reply = requests.post(
        f"{gateway.url}/sandbox/exec",
        data=(text + "\n\n").replace("\n", "\r\n").encode("utf-8-sig"),
        headers={"Content-Type": "application/x-www-form-urlencoded"},
    )
    assert reply.json()["stdout"] == "hi\n"


def test_the_example_in_the_docs_runs(daemon):
    example = re.search(r"```python\n(.*?)```", (REPO / "docs/gateway.md").read_text(), re.S)[1]
    source = example.replace("debian:bookworm", BUSYBOX)
    assert daemon.run(sys.executable, "-c", source).out == "42\n"

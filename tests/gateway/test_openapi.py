"""Schemathesis holds the gateway to the document that it serves."""

import re
import sys
from pathlib import Path

import pytest

from support import BUSYBOX
from support.gateway import Gateway

# Most requests get a real image or a live sandbox, so that they reach beyond the first refusal.
HOOKS = """
    import os
    import zlib

    import schemathesis


    @schemathesis.hook
    def before_call(context, case, kwargs):
        body = case.body
        if not isinstance(body, dict):
            return
        is_spared = zlib.crc32(repr(body).encode()) % 4 == 0
        if case.path == "/sandbox/create":
            if body.get("image") is None or (isinstance(body["image"], str) and not is_spared):
                body["image"] = os.environ["IMAGE"]
        elif isinstance(body.get("sandbox_id"), str) and not is_spared:
            body["sandbox_id"] = os.environ["DOOMED" if "terminate" in case.path else "LIVE"]
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_every_answer_matches_the_openapi_document(host):
    # A create with no body at all asks for the default image.
    host.cli("image", "tag", BUSYBOX, "python:3.11-slim")
    daemon = host.serve("--offline", "--max-sandboxes", 40, "--pids-limit", 64)
    gateway = Gateway(daemon)
    live = gateway.create(timeout=3600, memory=[128, 128])
    result = daemon.run(
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{gateway.url}/openapi.json",
        *("--url", gateway.url, "--seed", 7, "--max-examples", 60, "--no-color"),
        "--request-timeout=120",
        "--generation-database=none",
        "--suppress-health-check=all",
        "--checks=all",
        # A schema cannot say which images exist, and this URL's credential is not in a header.
        "--exclude-checks=positive_data_acceptance,ignored_auth",
        env={
            "SCHEMATHESIS_HOOKS": str(host.write("hooks.py", HOOKS)),
            "IMAGE": BUSYBOX,
            "LIVE": live,
            "DOOMED": gateway.create(),
        },
    )
    assert re.search(r"Tested: 4\b", result.out), result.out
    assert len(daemon.explain(live)["execs"]) > 20

"""Each way to install, tried in a clean folder outside the checkout.

Both builds use the development profile and cargo's usual folder, where the dependencies are
compiled already. They replace the binary there, so `make test-full` runs them last and alone.
"""

import re
import sys
import zipfile
from pathlib import Path

import pytest

from support import BINARY, BUSYBOX, REPO, base_env, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

JOB = f"""
    import modal

    def test_job():
        app = modal.App.lookup("installed", create_if_missing=True)
        sb = modal.Sandbox.create(app=app, image=modal.Image.from_registry({BUSYBOX!r}))
        assert sb.exec("hostname").stdout.read() == "modal\\n"
        sb.terminate()
"""


def users_env(host) -> dict[str, str]:
    """Nothing in it leads to the checkout's binary."""
    return {name: value for name, value in host.env.items() if name != "SANDLOT_BIN"}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory) -> Path:
    folder = tmp_path_factory.mktemp("dist")
    run(["make", "wheel", "PROFILE=dev", f"DIST={folder}"], env=base_env(), cwd=REPO, timeout=1500)
    (wheel,) = folder.glob("*.whl")
    return wheel


def test_the_wheel_carries_the_licences_and_its_types(wheel):
    with zipfile.ZipFile(wheel) as archive:
        files = {Path(name).name: archive.read(name) for name in archive.namelist()}
    assert {"py.typed", "LICENSE", "NOTICE"} <= files.keys()
    assert b"relink" in files["NOTICE"]
    for words in (
        rb"GNU LESSER GENERAL PUBLIC LICENSE\s+Version 2.1",
        rb"UNICODE LICENSE V3",
        rb"foldhash \S+: Zlib",
        rb"Copyright.*Tokio",
    ):
        assert re.search(words, files["NOTICE-THIRD-PARTY"]), words


def test_the_job_runs_from_the_wheel(wheel, host):
    options = {"env": users_env(host), "cwd": host.folder}
    run([sys.executable, "-m", "venv", "venv"], **options)
    run(["venv/bin/pip", "install", "--no-compile", wheel, "modal==1.7.1", "pytest"], **options)
    host.write("test_job.py", JOB)
    assert "1 passed" in run(["venv/bin/pytest", "--sandlot"], **options).out
    assert "1 passed" in run(["venv/bin/sandlot", "run", "--", "venv/bin/pytest"], **options).out


def test_the_job_runs_after_cargo_install(host):
    install = ["cargo", "install", "--locked", "--git", REPO.as_uri(), "sandlot"]
    options = {"env": users_env(host), "cwd": host.folder}
    target = options["env"].get("CARGO_TARGET_DIR", BINARY.parents[1])
    options["env"]["SANDLOT_AGENT_TARGET_DIR"] = f"{target}/embedded"
    run([*install, "--debug", "--target-dir", target, "--root", "."], timeout=1500, **options)
    host.write("test_job.py", JOB)
    job = run(["bin/sandlot", "run", "--", sys.executable, "-m", "pytest"], **options)
    assert "1 passed" in job.out

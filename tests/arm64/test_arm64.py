"""The arm64 binary on an arm64 kernel, under emulation. `make test-arm64` builds both."""

import json
import shlex

import modal
import pytest

from support import BINARY, BUILD_DIR, Identity
from support.guest import Guest, GuestDaemon, Machine

pytestmark = pytest.mark.timeout(900, func_only=True)

ARM64 = Machine(
    image="arm64-guest",
    binary=BINARY,
    emulator="qemu-system-aarch64",
    emulator_options="-machine virt -cpu cortex-a57",
    kernel_options="console=ttyAMA0 init=/init panic=-1",
)


class Root:
    """The guest's root account. With no systemd there, it names the cgroup to work beneath."""

    identity, home = Identity.ROOT, "/payload/home"

    def __init__(self, guest):
        self.guest = guest

    def script(self, *arguments):
        variables = f"SANDLOT_HOME={self.home} SANDLOT_CGROUP_PARENT=/sys/fs/cgroup/tests"
        return f"env {variables} SANDLOT_PULL=never sandlot {shlex.join(map(str, arguments))}"


@pytest.fixture(scope="module")
def root():
    with Guest(ARM64, {"python.tar": BUILD_DIR / ARM64.image / "python.tar"}) as guest:
        guest.sh("mkdir /sys/fs/cgroup/tests")
        yield Root(guest)


def test_doctor_finds_nothing_wrong(root):
    report = json.loads(root.guest.sh(root.script("doctor", "--json")).out)
    statuses = {check["name"]: check["status"] for check in report["checks"]}
    for name in ("namespaces", "users", "sandbox", "network", "memory", "cpu", "pids", "disk"):
        assert statuses[name] == "ok", report


def test_the_main_job_runs(root):
    root.guest.sh(root.script("image", "import", "python-arm64", "/payload/python.tar"))
    daemon = GuestDaemon(root, ()).use()
    image = modal.Image.from_registry("python-arm64")
    sb = daemon.create(image=image, timeout=900, memory=(128, 256), block_network=True)
    assert sb.exec("uname", "-m").stdout.read() == "aarch64\n"

    sb.filesystem.write_text("def test_sum(): assert 1 + 1 == 3", "/test_sum.py")
    tests = sb.exec("python3", "-m", "pytest", "-q", "/test_sum.py")
    assert "1 failed" in tests.stdout.read()
    assert tests.wait() == 1

    # A folder of the image is renamed by a seccomp listener, whose call numbers differ here.
    rename = sb.exec("python3", "-c", "import os; os.rename('/usr/share/doc', '/doc')")
    assert rename.wait() == 0, rename.stderr.read()
    sb.terminate()
    daemon.stop()

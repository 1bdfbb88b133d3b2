"""The recipe of docs/hosts.md for running sandlot itself in a container, tried with podman."""

import os
import re
import shlex
import sys

import pytest

from support import BINARY, BUSYBOX, REPO, busybox_tar, run

pytestmark = pytest.mark.slow

JOB = f"""
    import modal

    app = modal.App.lookup("in-a-container", create_if_missing=True)
    image = modal.Image.from_registry({BUSYBOX!r})
    sb = modal.Sandbox.create(app=app, image=image, memory=(32, 32), block_network=True)
    print(sb.exec("hostname").stdout.read().strip())
    sb.exec("dd", "if=/dev/zero", "of=/dev/null", "bs=128M", "count=1")
    sb.wait(raise_on_termination=False)
    print(sb.status().termination_reason_name)
"""

ENCLOSED = """
import subprocess, sys
from support import enclosure
sys.exit((enclosure.run if enclosure.is_needed() else subprocess.call)(sys.argv[1:]))
"""


def documented_options() -> list[str]:
    found = re.search(r"^docker run (.*?) IMAGE ", (REPO / "docs/hosts.md").read_text(), re.M)
    return shlex.split(found[1])


@pytest.fixture
def in_container(new_host):
    """Runs a command in a container that has the host's programs, and no route out."""
    assert os.geteuid() == 0, "podman's privileged containers need root"
    host = new_host(busybox=False)
    host.write("busybox.tar", busybox_tar())
    host.write("job.py", JOB)
    (root := host.folder / "root").mkdir()
    podman = ["podman", "--runtime=crun", "--cgroup-manager=cgroupfs", "--events-backend=none"]
    podman += [f"--{name}={host.folder / name}-of-podman" for name in ("root", "runroot", "tmpdir")]
    shared = {"/usr", "/bin", "/sbin", "/lib", "/lib64", sys.prefix, sys.base_prefix, str(BINARY)}
    shared |= {str(host.folder / name) for name in ("busybox.tar", "job.py")}
    options = [f"--volume={path}:{path}:ro" for path in sorted(shared)]
    # podman's default limits can lie above what this machine lets it set.
    options += ["--ulimit=nofile=4096", "--ulimit=nproc=4096", "--env=SANDLOT_PULL=never"]

    def start(*command, recipe):
        enclosed = ["unshare", "--net", "--mount", sys.executable, "-c", ENCLOSED]
        container = [*podman, "run", "--network=none", *options, *recipe, "--rootfs", f"{root}:O"]
        env = host.env | {"PYTHONPATH": str(REPO / "tests")}
        return run([*enclosed, *container, *command], env=env, check=False)

    start.folder = host.folder
    return start


def test_the_recipe_gives_sandboxes_with_limits(in_container):
    folder, recipe = in_container.folder, documented_options()
    doctor = in_container(BINARY, "doctor", recipe=recipe)
    assert doctor.code == 0, doctor.out + doctor.err

    # The image outlives its container, since the home is on a volume.
    in_container(BINARY, "image", "import", BUSYBOX, folder / "busybox.tar", recipe=recipe)
    job = in_container(BINARY, "run", "--", sys.executable, folder / "job.py", recipe=recipe)
    assert job.out.split() == ["modal", "memory_limit"], job.err


def test_doctor_in_an_unprivileged_container_names_the_missing_option(in_container):
    recipe = [word for word in documented_options() if word != "--privileged"]
    doctor = in_container(BINARY, "doctor", recipe=recipe)
    assert doctor.code == 1, doctor.out + doctor.err
    assert re.search(r"Fix: .*this container with `--privileged", doctor.out), doctor.out

"""Docker inside a sandbox, with busybox as the one image that it has."""

import fcntl

import pytest

from support.busybox import busybox_tar
from support.environment import BUILD_DIR
from support.host import Host
from support.processes import hog, sh, wait_until

DIND = "docker:28.3.3-dind"
WITH_DOCKER = {"enable_docker": True}


def build_stand_in(host: Host) -> None:
    """Has the stand-in for `DIND` made in the home that is kept between runs."""
    with (BUILD_DIR / "docker.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        host.cli("image", "pull", DIND, timeout=1800)


def start_docker(daemon, *command: str, image=None, **options):
    """A sandbox whose dockerd answers. Unless `image` is given, it has imported `busybox`."""
    import modal

    sandbox = daemon.create(
        *command,
        image=image or modal.Image.from_registry(DIND),
        **({"experimental_options": WITH_DOCKER, "timeout": 3600} | options),
    )

    def answers() -> bool:
        assert sandbox.poll() is None, sandbox.stderr.read()
        return sh(sandbox, "docker version", check=False).code == 0

    wait_until(answers, "dockerd", timeout=400)
    if image is None:
        sandbox.filesystem.write_bytes(busybox_tar(), "/tmp/busybox.tar")
        sh(sandbox, "docker import /tmp/busybox.tar busybox")
    return sandbox


def check_memory_kills(sb) -> None:
    """Needs a sandbox of `start_docker` with a limit of 256 MiB, and ends it."""
    import modal

    # containerd begins to watch for a kill only once the container has started.
    gated_hog = f"sh -c 'cat /gate; exec {hog(96)}'"
    sh(sb, "mkfifo /gate")
    sh(sb, f"docker run --detach --name hog --memory 48m --volume /gate:/gate busybox {gated_hog}")
    killed = sh(sb, "echo >/gate; docker wait hog")
    assert (killed.out, sb.poll()) == ("137\n", None), killed
    assert sh(sb, "docker inspect --format {{.State.OOMKilled}} hog").out == "true\n"
    with pytest.raises(modal.exception.ConflictError, match="memory limit"):
        sb.exec("sh", "-c", f"docker run busybox {hog(300)}; sleep 600").wait()
    assert (sb.poll(), sb.status().termination_reason.value) == (137, "memory_limit")

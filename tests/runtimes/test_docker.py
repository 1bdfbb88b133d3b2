"""An unmodified dockerd in a nested container. Nothing leads from here to the real network."""

import modal
import pytest

from support import Host, covers, sdk, sh, usage, wait_until
from support.daemon import lent
from support.docker import DIND, build_stand_in, check_memory_kills, start_docker
from support.mocks import GREETER_PORT, REFUSED, Mocks
from support.site import ALPHABET, SITE_ADDRESS, SITE_NAME, Site
from support.world import PRIVATE, PUBLIC, World

pytestmark = pytest.mark.slow

COMPOSE = """
services:
  server:
    image: busybox
    command: nc -ll -p 7 -e echo served
    ports: ["7007:7"]
    stop_grace_period: 0s
  client:
    image: busybox
    depends_on: [server]
    command: sh -c 'for i in $$(seq 100); do nc server 7 && break; sleep 0.1; done'
"""


@pytest.fixture(scope="module")
def mocks():
    with World() as world:
        yield Mocks(world)


@pytest.fixture(scope="module")
def site(mocks):
    site = Site()
    site.publish(mocks.world)
    return site


@pytest.fixture(scope="module")
def serve(python_host, mocks, site):
    build_stand_in(python_host)
    options = {"wrap": mocks.world.host.wrap, "env": {"SSL_CERT_FILE": str(site.certificate)}}
    with Host(home=python_host.home, busybox=False, **options) as host:
        host.env = {key: text for key, text in host.env.items() if "_PROXY" not in key.upper()}
        yield lambda *options: mocks.world.serve(host, "--fresh", "--allow-nesting", *options)


@pytest.fixture(scope="module")
def shared_daemon(serve):
    return serve()


@pytest.fixture
def daemon(shared_daemon):
    with lent(shared_daemon) as daemon:
        yield daemon


@covers("Sandbox.create(experimental_options=)", evidence="docs")
def test_docker_builds_runs_and_composes(daemon):
    sb = start_docker(daemon)
    assert sh(sb, "docker info --format {{.Driver}}").out.strip() in ("overlay2", "overlayfs")

    sb.filesystem.write_text("FROM busybox\nRUN echo built >/made\n", "/app/Dockerfile")
    for builder in ("DOCKER_BUILDKIT=1", "DOCKER_BUILDKIT=0"):
        sh(sb, f"{builder} docker build --no-cache -t made /app")
        assert sh(sb, "docker run --rm made cat /made").out == "built\n"
    assert sh(sb, "docker run --rm -t --privileged -u 1000 busybox id -u").out == "1000\r\n"

    sb.filesystem.write_text(COMPOSE, "/app/compose.yaml")
    assert sh(sb, "cd /app; docker compose run --rm -T client").out == "served\n"
    assert sh(sb, "docker run --rm --network host busybox nc 127.0.0.1 7007").out == "served\n"
    assert daemon.explain(sb)["runtime"] == "nested"


def test_its_containers_pass_the_policy_whatever_it_does_to_its_firewall(daemon, mocks):
    sb = start_docker(daemon)
    mocks.reset()

    def greeting(host: str, network: str) -> str:
        command = f"docker run --rm --network {network} busybox nc {host} {GREETER_PORT}"
        _, out, err = sh(sb, command, check=False)
        return (out.split("\n")[0] or err.rpartition(": ")[2]).strip()

    assert [greeting(host, "bridge") for host in ("allowed.test", PRIVATE)] == [PUBLIC, REFUSED]
    sh(sb, "for table in filter nat raw; do iptables -t $table -F; done")
    assert [greeting(host, "host") for host in (PUBLIC, PRIVATE)] == [PUBLIC, REFUSED]
    assert mocks.seen == [(PUBLIC, GREETER_PORT)] * 2
    sb.terminate(wait=True)
    recorded = daemon.cli("explain", sb.object_id, "--json").out
    assert "allowed.test" in recorded and PRIVATE in recorded


def test_what_dockerd_and_its_containers_fetch_is_recorded_and_replayed(
    serve, mocks, site, tmp_path
):
    dockerfile = f"""
        FROM busybox
        ADD https://{SITE_NAME}/file /
        RUN wget http://{SITE_NAME}/count
    """
    mocks.answers[SITE_NAME] = [SITE_ADDRESS]
    for mode in ("--record", "--replay"):
        site.seen.clear()
        daemon = serve(mode, tmp_path / "recording")
        sb = start_docker(daemon)
        sb.filesystem.write_text(dockerfile, "/app/Dockerfile")
        sh(sb, "docker build -t made /app")
        assert sh(sb, "docker run --rm made cat /file /count").out == f"{ALPHABET.decode()}1 0"
        assert bool(site.seen) == (mode == "--record")
        daemon.stop()


def test_a_containers_memory_kill_is_its_own_and_the_sandboxs_limit_ends_all(daemon):
    sb = start_docker(daemon, memory=(256, 256))
    assert usage.cgroups(sb.object_id)
    check_memory_kills(sb)
    wait_until(lambda: not usage.cgroups(sb.object_id), "no cgroup left")


@sdk(since="1.7")
def test_dockers_state_is_in_a_snapshot_and_under_the_disk_limit(serve):
    daemon = serve("--disk-limit", "64MiB")
    sb = start_docker(daemon, runtime="vm", experimental_options={})
    # A deleted file and a replaced folder are what an overlay marks specially.
    change = "rm /bin/nc; rm -r /home; mkdir /home; echo new >/home/file"
    sh(sb, f"docker run --name changed busybox sh -c '{change}'; docker commit changed changed")

    restored = start_docker(daemon, image=sb.snapshot_filesystem())
    look = "docker run --rm changed sh -c 'ls /home; test -e /bin/nc || echo gone'"
    assert sh(restored, look).out == "file\ngone\n"
    fill = "docker run --rm busybox dd if=/dev/zero of=/file bs=1M count=100"
    assert "No space left" in sh(restored, fill, check=False).err
    daemon.end_test()


def test_bubblewrap_runs_in_any_sandbox(python_host):
    image = modal.Image.debian_slim().apt_install("bubblewrap")
    command = "bwrap --unshare-all --ro-bind / / --proc /proc --dev /dev --tmpfs /tmp ls /proc/1/ns"
    with Host(home=python_host.home, busybox=False) as host:
        for options, works in (((), False), (("--allow-nesting",), True)):
            sb = host.serve("--fresh", *options).create(image=image)
            assert (sh(sb, command, check=False).code == 0) == works


def test_the_stand_in_takes_options_for_dockerd(daemon):
    sb = daemon.create("--version", image=modal.Image.from_registry(DIND))
    assert sb.stdout.read().startswith("Docker version")

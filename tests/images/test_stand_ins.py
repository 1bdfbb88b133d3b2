"""Stand-ins, and the package managers that `modal.Image` drives. These need the package mirrors."""

import random
import sys

import modal
import pytest

from support import Identity, available_identities, covers, sh
from support.images import from_registry, listed, output, write_files
from support.registry import Registry

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

OWN_PYTHON = "{}.{}".format(*sys.version_info)
VERSION = "python -c 'import sys, ssl, sqlite3; print(*sys.version_info[:2], sep=\".\")'"
USE_PACKAGE = "python -c 'import six; print(six.__version__)'"
PROJECT = """
[project]
name = "example"
version = "1"
requires-python = ">=3.10"
dependencies = ["six==1.16.0"]
"""


@covers("Image.apt_install", evidence="docs")
def test_the_default_image_takes_debian_and_python_packages(python_daemon):
    image = modal.Image.debian_slim().apt_install("hello").pip_install("six==1.16.0")
    script = f"hello; {VERSION}; {USE_PACKAGE}; gcc -dumpversion >/dev/null"
    assert output(python_daemon, image, script) == f"Hello, world!\n{OWN_PYTHON}\n1.16.0\n"


@covers(
    "Image.uv_pip_install",
    "Image.pip_install_from_requirements",
    "Image.pip_install_from_pyproject",
    "Image.uv_sync",
    "Image.poetry_install_from_file",
    evidence="docs",
)
@pytest.mark.parametrize("way", ["uv", "requirements", "pyproject", "uv_sync", "poetry"])
def test_each_way_to_install_a_python_package(python_daemon, tmp_path, way):
    write_files(tmp_path, {"requirements.txt": "six==1.16.0\r\n", "pyproject.toml": PROJECT})
    base, project = modal.Image.debian_slim(), str(tmp_path / "pyproject.toml")
    image = {
        "uv": lambda: base.uv_pip_install("six==1.16.0"),
        "requirements": lambda: base.pip_install_from_requirements(tmp_path / "requirements.txt"),
        "pyproject": lambda: base.pip_install_from_pyproject(project),
        "uv_sync": lambda: base.uv_sync(str(tmp_path), frozen=False),
        "poetry": lambda: base.poetry_install_from_file(project, ignore_lockfile=True),
    }[way]()
    assert output(python_daemon, image, USE_PACKAGE) == "1.16.0\n"


@covers("Image.pip_install_private_repos", evidence="sdk")
def test_a_private_repository_is_installed_with_the_secrets_token(python_daemon, tmp_path):
    # Git takes the repository from a folder, and only for the URL that holds the right token.
    project = write_files(tmp_path, {"pyproject.toml": PROJECT, "inside.py": ""})
    image = (
        modal.Image.debian_slim()
        .apt_install("git")
        .add_local_dir(project, "/repos/me/example", copy=True)
        .run_commands(
            "git config --global url.file:///repos/.insteadOf https://me:right@github.com/",
            "cd /repos/me/example && git init -q && git add . && "
            "git -c user.name=test -c user.email=test@example.invalid commit -qm First",
        )
        .pip_install_private_repos(
            "github.com/me/example",
            git_user="me",
            secrets=[modal.Secret.from_dict({"GITHUB_TOKEN": "right"})],
        )
    )
    assert output(python_daemon, image, f"python -m inside && {USE_PACKAGE}") == "1.16.0\n"


@pytest.mark.parametrize("version", ["3.11", "3.13"])
def test_add_python_gives_a_base_without_one_the_version_asked_for(python_daemon, version):
    image = from_registry("debian:bookworm-slim", add_python=version).pip_install("six==1.16.0")
    assert output(python_daemon, image, f"{VERSION}; {USE_PACKAGE}") == f"{version}\n1.16.0\n"


def test_a_python_that_debian_lacks(python_daemon):
    image = from_registry("python:3.13-slim").apt_install("hello").pip_install("six==1.16.0")
    script = f"{VERSION}; {USE_PACKAGE}; pip --version >/dev/null && hello"
    assert output(python_daemon, image, script) == "3.13\n1.16.0\nHello, world!\n"


@covers("Image.micromamba", "Image.micromamba_install", evidence="docs")
def test_micromamba_installs_into_the_environment_of_the_main_process(python_daemon):
    image = modal.Image.micromamba("3.13").micromamba_install("six", channels=["conda-forge"])
    sandbox = python_daemon.create("sh", "-c", f"{VERSION}; {USE_PACKAGE}", image=image)
    assert sandbox.stdout.read().startswith("3.13\n1.")


def test_busybox(python_daemon):
    assert output(python_daemon, from_registry("busybox"), "id -un; ls -d /tmp") == "root\n/tmp\n"


def test_a_stand_in_holds_nothing_of_the_host(python_daemon):
    sandbox = python_daemon.create(image=from_registry("debian:bookworm-slim"))
    urls = sh(sandbox, "grep -rhoE 'https?://[^/ ]+' /etc/apt --include='*.*' | sort -u").out
    assert urls == "http://deb.debian.org\n"


@pytest.mark.parametrize("mode", [m for m in available_identities() if m != Identity.ROOT], ids=str)
def test_packages_install_on_an_imported_base_without_root(python_daemon, new_host, mode):
    source = python_daemon.create(image=from_registry("python:3.11-slim"))
    pack = source.exec("tar", "--create", "--one-file-system", "--directory=/", ".", text=False)
    host = new_host(mode, busybox=False)
    host.cli("image", "import", "imported", host.write("root.tar", pack.stdout.read()))

    # openssh-client gives a program to a group of its own, which the single id has to pretend.
    image = from_registry("imported").apt_install("openssh-client").pip_install("six==1.16.0")
    assert output(host.serve(), image, f"command -v ssh; {USE_PACKAGE}") == "/usr/bin/ssh\n1.16.0\n"


def test_a_stand_in_serves_while_the_mirror_is_down_and_never_shadows_the_real_image(
    python_host, layered, tmp_path
):
    # Other tests share this home, so the real image gets a patch version that only this one uses.
    base = f"python:{OWN_PYTHON}.{random.randrange(100, 10**9)}-slim-bookworm"
    with Registry(tmp_path) as mirror:
        mirror.push(layered.source, f"library/{base}")
        mirror.stop()
        options = ["--fresh", "--pull", "missing", "--registry-mirror", f"http://{mirror.host}"]
        daemon = python_host.serve(*options)
        for image in (None, None, from_registry(base)):
            assert output(daemon, image, VERSION) == f"{OWN_PYTHON}\n"
        assert "building:" not in daemon.log()

        mirror.start()
        assert output(daemon, from_registry(base), "echo $GREETING") == "hello there\n"
        daemon.stop()
    assert [image["origin"] for image in listed(python_host) if image["tag"] == base] == ["pulled"]
    python_host.cli("image", "remove", base)


@pytest.mark.parametrize(
    ("tag", "script", "expected"),
    [
        ("python:3.8-slim", VERSION, "3.8"),
        ("python:3.15-slim", VERSION, "3.15"),
        ("node:22-slim", "npm --version >/dev/null && node --version | cut -d. -f1", "v22"),
    ],
)
def test_old_and_new_pythons_and_node_have_stand_ins(python_daemon, tag, script, expected):
    assert output(python_daemon, from_registry(tag), script) == f"{expected}\n"


def test_modal_run_shows_a_sandboxs_build_log_and_its_stand_in_once(python_daemon):
    script = f"""
        import warnings
        import modal
        app = modal.App("builder")

        @app.local_entrypoint()
        def main():
            for step in ("echo $((6 * 7))-{random.random()}", "true"):
                # As many libraries do when they are imported.
                warnings.filterwarnings("ignore", step)
                image = modal.Image.from_registry("debian:bookworm-slim").run_commands(step)
                modal.Sandbox.create("true", app=app, image=image).wait()
    """
    ran = python_daemon.modal("run", python_daemon.host.write("build_once.py", script))
    shown = " ".join((ran.out + ran.err).split())
    assert (shown.count("42-0."), shown.count("is a stand-in")) == (1, 1), shown

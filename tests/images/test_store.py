"""`sandlot image list|tag|remove|prune|save|load`, and a store on a full disk."""

import os
import sqlite3
import sys
from contextlib import closing

import modal
import pytest

from support import BUSYBOX, available_identities, busybox_tar, sh
from support.images import (
    build_error,
    from_registry,
    listed,
    member,
    output,
    stored_layers,
    tags,
    tar_of,
)
from support.warm import warm_python

BUILD_AND_READ = """
    import modal
    app = modal.App.lookup("offline", create_if_missing=True)
    image = (
        modal.Image.from_registry("test-busybox")
        .add_local_file(__file__, "/script.py", copy=True)
        .run_commands("cat /proc/sys/kernel/random/uuid > /rolled; rm /etc/group")
    )
    check = "cat /rolled; ls /script.py /etc/group"
    sb = modal.Sandbox.create("sh", "-c", check, app=app, image=image)
    print(sb.stdout.read())
"""


def error_of(host, *arguments) -> str:
    result = host.cli("image", *arguments, check=False)
    assert result.code == 1, result
    return result.err


def test_tags_are_listed_added_and_removed(host):
    [image] = listed(host)
    assert (image["tag"], image["origin"]) == (f"{BUSYBOX}:latest", "imported")
    assert image["size_bytes"] > 500_000
    host.cli("image", "tag", BUSYBOX, "ubuntu:24.04")
    host.cli("image", "tag", image["id"], "docker.io/me/app")
    host.cli("image", "remove", BUSYBOX)
    rows = [row.split()[:3] for row in host.cli("image", "list").out.splitlines()]
    assert rows == [
        ["TAG", "ID", "ORIGIN"],
        ["me/app:latest", image["id"], "imported"],
        ["ubuntu:24.04", image["id"], "imported"],
    ]
    assert output(host.serve(), from_registry("ubuntu:24.04"), "echo hello") == "hello\n"
    assert "no image has the tag" in error_of(host, "remove", BUSYBOX)
    assert "not in the store" in error_of(host, "tag", "missing", "other")
    assert "not an image name" in error_of(host, "tag", "me/app", "Bad Name")


def test_prune_spares_what_a_sandbox_or_a_kept_image_needs(new_host, identity):
    host = new_host(identity)
    daemon = host.serve()
    snapshot = daemon.create(image=from_registry().run_commands("touch /a")).snapshot_filesystem()
    running = daemon.create(image=from_registry().run_commands("echo b > /b; chown 1000 /b"))
    from_registry().run_commands("touch /unused").build(daemon.app())
    layers = stored_layers(host)

    assert "Removed 0 images and 0 layers" in host.cli("image", "prune").out
    host.cli("image", "remove", BUSYBOX)
    host.cli("image", "prune", "--all")
    assert stored_layers(host) == layers, "the daemon has handed all of them out"
    for mark in host.home.glob("daemons/*/images/handed-out/*"):
        os.utime(mark, (0, 0))
    host.cli("image", "prune", "--all")
    assert len(layers - stored_layers(host)) == 1
    assert sh(running, "cat /b").out == "b\n"
    assert output(daemon, modal.Image.from_id(snapshot.object_id), "ls /a") == "/a\n"

    daemon.stop()
    host.cli("image", "remove", snapshot.object_id)
    host.cli("image", "prune")
    assert not listed(host, "--all") and not stored_layers(host)
    assert not any(host.home.glob("images/archives/*"))


def test_the_cache_of_a_base_that_has_gone_is_pruned(host):
    from_registry().run_commands("touch /a").build(host.serve().app())
    host.cli("image", "remove", BUSYBOX)
    assert "Removed 3 images and 2 layers" in host.cli("image", "prune").out


def test_a_saved_store_runs_the_same_script_with_no_network(unplugged, host, new_host):
    script = host.write("script.py", BUILD_AND_READ)
    built = host.cli("run", "--", *warm_python(), script)
    assert "building:" in built.err and built.out.split()[1:] == ["/script.py"]
    host.cli("image", "save", "images.tar")

    island = new_host(busybox=False, wrap=unplugged.wrap)
    island.cli("image", "load", host.folder / "images.tar")
    again = island.cli("run", "--offline", "--", sys.executable, script)
    assert again.out == built.out and "building:" not in again.err


def test_a_saved_store_loads_under_another_identity(host, new_host):
    sandbox = host.serve().create()
    sh(sandbox, "rm -r /home; mkdir /home; touch /home/f; rm /etc/group; chmod 4711 /home/f")
    snapshot = sandbox.snapshot_filesystem().object_id
    host.cli("image", "save", "images.tar")

    other = new_host(available_identities()[-1], busybox=False)
    other.cli("image", "load", other.write("images.tar", (host.folder / "images.tar").read_bytes()))
    script = "stat -c '%n %a %u' /home/*; ! ls /etc/group"
    assert output(other.serve(), modal.Image.from_id(snapshot), script) == "/home/f 4711 0\n"


def test_a_damaged_or_foreign_file_loads_nothing(host, new_host):
    host.cli("image", "save", "images.tar")
    saved = (host.folder / "images.tar").read_bytes()
    empty = new_host(busybox=False)
    for contents, cause in [
        (saved[: len(saved) // 2], "cut short"),
        (saved[:100_000] + b"changed" + saved[100_007:], "damaged"),
        (saved.replace(b'"version":1', b'"version":9', 1), "upgrade sandlot"),
        (tar_of(member("etc/passwd")), "sandlot image import"),
    ]:
        assert cause in error_of(empty, "load", empty.write("bad.tar", contents))
    assert not listed(empty, "--all")


def test_a_store_of_a_later_format_is_left_alone(host):
    with closing(sqlite3.connect(host.home / "images/index.db")) as index:
        index.execute("PRAGMA user_version = 99")
    assert "upgrade sandlot" in error_of(host, "list")


def test_offline_refuses_to_make_a_stand_in(host):
    refusal = build_error(host.serve("--offline"), modal.Image.debian_slim())
    assert "--offline" in refusal and "sandlot image load" in refusal


@pytest.mark.parametrize(
    ("tag", "tool"), [("debian:bookworm-slim", "mmdebstrap"), ("python:3.12-slim", "micromamba")]
)
def test_a_recipe_names_the_host_tool_that_it_lacks(host, tag, tool):
    result = host.cli("image", "pull", tag, env={"PATH": "/nowhere"}, check=False)
    assert result.code == 1 and f"needs the host tool {tool}" in result.err


def test_a_python_that_no_recipe_has_is_refused(daemon):
    assert "has no stand-in" in build_error(daemon, from_registry("python:3.7-slim"))


def test_a_full_disk_fails_an_import_or_a_build_and_the_next_try_succeeds(unplugged, new_host):
    host = new_host(busybox=False, wrap=unplugged.wrap)
    host.home.mkdir()
    unplugged.run(f"mount -t tmpfs -o size=32m,mode=700 disk '{host.home}'")
    host.cli("image", "import", BUSYBOX, host.write("busybox.tar", busybox_tar()))
    # It fits as an archive, and not beside its unpacked tree.
    large = host.write("large.tar", tar_of(member("large", os.urandom(16 << 20))))
    build = """
        import modal
        base = modal.Image.from_registry("test-busybox")
        image = base.run_commands("dd if=/dev/zero of=/large bs=1000000 count=40")
        app = modal.App.lookup("full", create_if_missing=True)
        sb = modal.Sandbox.create("wc", "-c", "/large", app=app, image=image)
        print(sb.stdout.read())
    """
    assert "No space left" in error_of(host, "import", "large", large)
    assert "No space left" in host.run_python(build, check=False).err
    assert tags(host) == {f"{BUSYBOX}:latest"}

    unplugged.run(f"mount -o remount,size=128m '{host.home}'")
    host.cli("image", "import", "large", large)
    assert host.run_python(build).out.split() == ["40000000", "/large"]

"""Snapshots, mounted images, ids and published names."""

import json

import modal
import pytest
from modal.exception import InvalidError, NotFoundError

from support import Identity, covers, sh, unique, wait_until
from support.images import from_registry, listed, output, stored_layers, uncached

MAKE_TREE = """
    set -e
    mkdir -p /work/sub /work/empty && cd /work
    echo text > file && chmod 4750 file && ln file sub/second-name
    ln -s ../missing//target link && mkfifo pipe && touch .wh.literal && chmod 1777 empty
    echo secret > unreadable && chown 1000:50 unreadable && chmod 0 unreadable
    echo end | dd of=sparse bs=1 seek=1073741824 2>/dev/null
    touch -d '2001-02-03 04:05:06' file
"""
DESCRIBE_TREE = """
    find . -mindepth 1 -type d | sort | xargs stat -c '%n %a %u:%g'
    find . ! -type d | sort | xargs stat -c '%N %F %a %u:%g %h %s %b %Y'
    cat file unreadable; tail -c 4 sparse
"""


@covers("Sandbox.snapshot_filesystem", evidence="tested")
def test_a_snapshot_keeps_deletions_owners_modes_links_and_holes(identity_daemon):
    source = identity_daemon.create()
    sh(source, MAKE_TREE + "rm /etc/group; rm -r /home; mkdir /home; touch /home/new")
    script = f"ls /etc/group /home 2>&1; cd /work; {DESCRIBE_TREE}"
    expected = sh(source, script).out
    assert ("1000:50" in expected) == (identity_daemon.identity != Identity.SINGLE)
    snapshot = source.snapshot_filesystem()

    sh(source, "echo later > /work/file")
    source.terminate(wait=True)
    assert output(identity_daemon, modal.Image.from_id(snapshot.object_id), script) == expected
    [size] = [
        i["size_bytes"] for i in listed(identity_daemon.host) if i["id"] == snapshot.object_id
    ]
    assert size < 10 << 20


@covers("Sandbox.snapshot_directory", "Sandbox.mount_image", evidence="tested")
def test_a_directory_travels_to_another_sandbox(identity_daemon):
    source, target = identity_daemon.create(), identity_daemon.create()
    expected = sh(source, MAKE_TREE + DESCRIBE_TREE).out
    target.mount_image("/new/place", source.snapshot_directory("/work"))
    assert sh(target, f"cd /new/place; {DESCRIBE_TREE}").out == expected


@covers("Sandbox.unmount_image", evidence="tested")
def test_a_mount_hides_what_was_there_and_its_writes_end_with_it(sb):
    sh(sb, "mkdir /a /b; echo image > /a/f; echo beneath > /b/hidden")
    image = sb.snapshot_directory("/a")
    sb.mount_image("/b", image)
    assert sh(sb, "ls /b; echo changed > /b/f").out == "f\n"
    changed = sb.snapshot_directory("/b")
    sb.unmount_image("/b")
    assert sh(sb, "ls /b").out == "hidden\n"

    sb.mount_image("/b", image)
    sb.mount_image("/c", changed)
    sb.mount_image("/d", modal.Image.from_scratch())
    assert sh(sb, "cat /b/f /c/f; ls /d; touch /d/x").out == "image\nchanged\n"


def test_bad_paths_are_named(sb):
    with pytest.raises(NotFoundError, match="/missing"):
        sb.snapshot_directory("/missing")
    with pytest.raises(InvalidError, match="/etc/passwd"):
        sb.snapshot_directory("/etc/passwd")
    with pytest.raises(InvalidError):
        sb.mount_image("/", sb.snapshot_directory("/home"))
    with pytest.raises((InvalidError, NotFoundError), match="/home"):
        sb.unmount_image("/home")
    assert sh(sb, "echo alive").out == "alive\n"


def test_a_link_in_a_snapshot_path_stays_inside_the_sandbox(sb, tmp_path):
    (tmp_path / "of-the-host").touch()
    sh(sb, f"mkdir -p {tmp_path}; touch {tmp_path}/inside; ln -s {tmp_path} /link")
    sb.mount_image("/seen", sb.snapshot_directory("/link"))
    assert sh(sb, "ls /seen").out == "inside\n"


def test_a_snapshot_keeps_the_images_settings_and_can_be_built_on(daemon):
    source = daemon.create(image=from_registry().env({"A": "a"}).workdir("/w"), env={"B": "b"})
    sh(source, "echo saved > f")
    image = modal.Image.from_id(source.snapshot_filesystem().object_id).run_commands("cp f g")
    assert output(daemon, image, 'echo "$A$B $PWD"; cat g') == "a /w\nsaved\n"


def test_a_snapshot_stores_only_what_changed(host):
    sandbox = host.serve().create()
    before = stored_layers(host)
    sh(sandbox, "echo new > /new")
    sandbox.snapshot_filesystem()
    [layer] = stored_layers(host) - before
    assert [path.name for path in host.home.glob(f"images/trees/*/{layer}/fs/**/*")] == ["new"]


@pytest.mark.parametrize("steps", [70, pytest.param(520, marks=pytest.mark.slow)])
@pytest.mark.timeout(900)
def test_snapshots_at_every_step_never_run_out_of_layers(daemon, steps):
    image = from_registry().run_commands("mkdir /steps; touch /steps/last-0")
    for step in range(1, steps + 1):
        sandbox = daemon.create(image=image)
        script = f"echo {step} > /steps/{step}; mv /steps/last-* /steps/last-{step}"
        sh(sandbox, script + "; rm /etc/group" * (step == 3))
        image = sandbox.snapshot_filesystem()
        sandbox.terminate()
    script = "cat /steps/* | sort -n; ls /steps | grep last; ! ls /etc/group"
    assert output(daemon, image, script).split() == [
        *map(str, range(1, steps + 1)),
        f"last-{steps}",
    ]


@covers("Sandbox.snapshot_filesystem(ttl=)", evidence="sdk")
def test_a_snapshot_expires_after_its_ttl(host):
    daemon = host.serve()
    sandbox = daemon.create()
    brief, lasting = sandbox.snapshot_filesystem(ttl=1), sandbox.snapshot_filesystem(ttl=None)
    wait_until(lambda: brief.object_id not in str(listed(host)), "the snapshot to expire")
    with pytest.raises(NotFoundError):
        daemon.create(image=modal.Image.from_id(brief.object_id))
    assert "Removed 1 image " in host.cli("image", "prune").out
    assert output(daemon, modal.Image.from_id(lasting.object_id), "echo kept") == "kept\n"


@covers("Image.from_id", "Image.objects.delete", evidence="tested")
def test_deleting_an_image_leaves_its_parent_its_children_and_its_sandboxes(daemon):
    parent = uncached().run_commands("touch /parent")
    middle = parent.run_commands("touch /middle")
    child = middle.run_commands("touch /child").build(daemon.app())
    running = daemon.create(image=middle)
    modal.Image.objects.delete(middle.object_id)

    with pytest.raises(NotFoundError, match="Could not find image with ID"):
        modal.Image.from_id(middle.object_id).build(daemon.app())
    with pytest.raises(NotFoundError, match="No Image with ID"):
        modal.Image.objects.delete(middle.object_id)
    assert sh(running, "ls /middle").out == "/middle\n"
    assert output(daemon, modal.Image.from_id(parent.object_id), "ls /parent") == "/parent\n"
    assert output(daemon, modal.Image.from_id(child.object_id), "ls /middle") == "/middle\n"


@covers("Image.publish", "Image.from_name", evidence="sdk")
def test_a_published_name_follows_the_last_publisher(daemon):
    name = unique()
    with pytest.raises(NotFoundError, match=name):
        daemon.create(image=modal.Image.from_name(name))
    for version in ("1", "2"):
        image = from_registry().env({"VERSION": version}).build(daemon.app())
        image.publish(name)
        image.publish(f"{name}:v{version}")
    assert output(daemon, modal.Image.from_name(name), "echo $VERSION") == "2\n"
    assert output(daemon, modal.Image.from_name(f"{name}:v1"), "echo $VERSION") == "1\n"

    daemon.modal("image", "names", "delete", f"{name}:v1", "--yes")
    names = json.loads(daemon.modal("image", "names", "list", "--json", "--prefix", name).out)
    assert [item["tag"] for item in names] == [f"{name}:latest", f"{name}:v2"]


def test_snapshots_and_names_outlive_the_daemon_unless_it_is_fresh(host):
    def snapshot(*options) -> str:
        daemon = host.serve(*options)
        sandbox = daemon.create()
        sh(sandbox, "echo saved > /f")
        image = sandbox.snapshot_filesystem()
        image.publish("fresh" if options else "lasting")
        daemon.stop()
        return image.object_id

    lasting = snapshot()
    layers = stored_layers(host)
    fresh = snapshot("--fresh")
    assert stored_layers(host) == layers

    daemon = host.serve()
    for image in (modal.Image.from_id(lasting), modal.Image.from_name("lasting")):
        assert output(daemon, image, "cat /f") == "saved\n"
    for image in (modal.Image.from_id(fresh), modal.Image.from_name("fresh")):
        with pytest.raises(NotFoundError):
            daemon.create(image=image)
    with pytest.raises(NotFoundError):
        host.serve("--fresh").create(image=modal.Image.from_id(lasting))


@covers("Sandbox._experimental_get_exit_snapshot", evidence="docs sdk")
def test_an_exit_snapshot_is_taken_however_the_sandbox_ends(daemon):
    options = {"experimental_options": {"enable_exit_snapshot": True}}
    failed = daemon.create("sh", "-c", "echo failed > /f; exit 3", **options)
    stopped = daemon.create(**options)
    sh(stopped, "echo stopped > /f")
    with pytest.raises(modal.exception.TimeoutError):
        stopped._experimental_get_exit_snapshot(timeout=0)
    stopped.terminate()
    images = [sandbox._experimental_get_exit_snapshot() for sandbox in (failed, stopped)]
    assert [output(daemon, image, "cat /f") for image in images] == ["failed\n", "stopped\n"]
    with pytest.raises(InvalidError):
        daemon.create("true")._experimental_get_exit_snapshot()

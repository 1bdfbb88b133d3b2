"""What volumes are reported to do on Modal: applied under --strict, and otherwise a finding."""

import json

import modal
import pytest

from support import BUSYBOX, Host, sh
from support.daemon import lent
from support.volumes import new_volume, paths, upload


@pytest.fixture(scope="module")
def shared_strict_daemon():
    with Host() as host:
        yield host.serve("--strict")


@pytest.fixture
def strict(shared_strict_daemon):
    with lent(shared_strict_daemon) as daemon:
        yield daemon


def test_a_volumes_path_is_a_link(strict):
    volume, inner = new_volume(), new_volume()
    upload(volume, {"file": ""})
    sb = strict.create(volumes={"/mnt/data": volume, "/mnt/data/in": inner}, workdir="/")
    script = (
        "test -L /mnt/data && realpath /mnt/data; find /mnt/data -type f; find /mnt/data/ -type f"
    )
    assert sh(sb, script).out == f"/__modal/volumes/{volume.object_id}\n/mnt/data/file\n"
    sh(sb, "touch /mnt/data/new /mnt/data/in/deep")
    sb.reload_volumes()
    assert ("new" in paths(volume), paths(inner)) == (True, ["deep"])
    assert sh(strict.create(image=sb.snapshot_filesystem()), "ls /mnt", check=False).out == ""


def test_a_container_does_not_start_with_a_volume_over_files(strict):
    steps = "mkdir /empty /full /emptied; touch /full/.hidden /emptied/f; ln -s full /link"
    image = modal.Image.from_registry(BUSYBOX).run_commands(steps, "rm /emptied/f")
    for path in ("/empty", "/emptied", "/full/new"):
        sb = strict.create("touch", "file", image=image, volumes={path: new_volume()}, workdir=path)
        sb.wait()
        assert sb.returncode == 0
    for path in ("/full", "/link"):
        sb = strict.create("true", image=image, volumes={path: new_volume()})
        sb.wait(raise_on_termination=False)
        record = strict.explain(sb)
        assert record["termination_reason"] == "start_failed"
        assert f"cannot mount a volume at {path}" in record["cause"]


def test_only_a_v2_volume_has_hard_links(strict):
    sb = strict.create(volumes={"/v1": new_volume(1), "/v2": new_volume(2)})
    for _ in range(2):
        script = "for d in /v1 /v2 /tmp; do rm -f $d/b; touch $d/a; ln $d/a $d/b && echo $d; done"
        assert sh(sb, script).out.split() == ["/v2", "/tmp"]
        sb.reload_volumes()


def test_by_default_each_works_and_is_a_finding(host):
    script = f"""
        import modal
        app = modal.App.lookup("app", create_if_missing=True)
        volume = modal.Volume.from_name("data", create_if_missing=True)
        for name, path, command in [
            ("over", "/etc", "true"),
            ("find", "/data", "true; find /data -type f"),
            ("slash", "/data", "find /data/ -type f; find -L /data; echo /data"),
        ]:
            image = modal.Image.from_registry("{BUSYBOX}")
            sb = modal.Sandbox.create(app=app, image=image, name=name, volumes={{path: volume}})
            assert sb.exec("sh", "-c", command).wait() == 0
            sb.terminate(wait=True)
    """
    host.run_python(script, "--report", host.folder / "report.json")
    report = json.loads((host.folder / "report.json").read_text())
    names = {sandbox["id"]: sandbox["name"] for sandbox in report["sandboxes"]}
    differences = [it for it in report["findings"] if it["kind"] == "differs_on_modal"]
    found = {names[it["sandbox_id"]]: it["message"] for it in differences}
    assert found.keys() == {"over", "find"}
    assert "not empty" in found["over"] and "is a link" in found["find"]

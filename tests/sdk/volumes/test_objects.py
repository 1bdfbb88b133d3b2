"""Making, finding, renaming and deleting volumes."""

import time

import modal
import pytest
from modal.exception import AlreadyExistsError, InvalidError, NotFoundError

from support import covers, sdk, sh, unique, warns
from support.volumes import new_volume, texts, upload


@covers("Volume.from_name", "Volume.name", "Volume.info", evidence="sdk docs")
def test_a_name_leads_to_one_volume_in_each_environment(daemon):
    name = unique()
    with pytest.raises(NotFoundError, match=name):
        modal.Volume.from_name(name).hydrate()
    made = new_volume(name=name)
    found = modal.Volume.from_name(name).hydrate()
    assert (found.object_id, found.name, found.info().name) == (made.object_id, name, name)
    assert abs(found.info().created_at.timestamp() - time.time()) < 600
    other = modal.Volume.from_name(name, environment_name=unique(), create_if_missing=True)
    assert other.hydrate().object_id != made.object_id


@sdk(since="1.4")
@covers("Volume.from_id", evidence="sdk")
def test_an_id_leads_to_its_volume_and_version(any_volume):
    upload(modal.Volume.from_id(any_volume.object_id), {"file": "text"})
    assert texts(any_volume) == {"file": "text"}
    for unknown in ("vo-unknown", "vo-/../.."):
        with pytest.raises(NotFoundError):
            modal.Volume.from_id(unknown).hydrate()


@sdk(since="1.4")
def test_a_volume_keeps_its_version(volume):
    with pytest.raises(InvalidError, match="has version v2"):
        new_volume(1, volume.name)


@covers("Volume.objects.create", "Volume.objects.list", evidence="sdk")
def test_volumes_are_listed_newest_first_across_pages(daemon):
    where = {"environment_name": unique()}
    names = [f"volume-{number}" for number in range(103)]
    for name in names:
        modal.Volume.objects.create(name, **where)
    with pytest.raises(AlreadyExistsError):
        modal.Volume.objects.create(names[0], **where)
    modal.Volume.objects.create(names[0], allow_existing=True, **where)
    with modal.Volume.ephemeral(**where):
        assert [volume.name for volume in modal.Volume.objects.list(**where)] == names[::-1]
    assert len(modal.Volume.objects.list(max_objects=2, **where)) == 2


@covers("Volume.rename", evidence="sdk docs")
def test_a_renamed_volume_keeps_its_files(volume):
    upload(volume, {"file": "text"})
    with pytest.raises(AlreadyExistsError):
        modal.Volume.rename(volume.name, new_volume().name)
    with pytest.raises(InvalidError, match="Invalid Volume name"):
        modal.Volume.rename(volume.name, "no/slash")
    modal.Volume.rename(volume.name, name := unique())
    assert texts(modal.Volume.from_name(name)) == {"file": "text"}
    with pytest.raises(NotFoundError):
        modal.Volume.from_name(volume.name).hydrate()


@covers("Volume.objects.delete", evidence="sdk unknown")
def test_a_deleted_volume_frees_its_name_and_a_running_sandbox_keeps_its_view(daemon, volume):
    upload(volume, {"file": "text"})
    # Older SDKs look the name up at each use, and with `create_if_missing` would make it again.
    volume = modal.Volume.from_name(volume.name)
    sb = daemon.create(volumes={"/v": volume})
    modal.Volume.objects.delete(volume.name)
    with pytest.raises(NotFoundError):
        modal.Volume.objects.delete(volume.name)
    with pytest.raises(NotFoundError):
        daemon.create(volumes={"/v": volume})
    with pytest.raises(NotFoundError):
        sb.reload_volumes()
    assert sh(sb, "touch /v/more; cat /v/file").out == "text"
    assert texts(new_volume(name=volume.name)) == {}


@covers("Volume.ephemeral", evidence="sdk docs")
@pytest.mark.parametrize("version", [1, 2])
def test_an_ephemeral_volume_works_without_a_name(daemon, version):
    with modal.Volume.ephemeral(version=version) as volume:
        upload(volume, {"in": "text"})
        daemon.create("cp", "/v/in", "/v/out", volumes={"/v": volume}).wait()
        assert texts(volume) == {"in": "text", "out": "text"}
        assert volume.info().name is None


@pytest.mark.parametrize("method", ["commit", "reload"])
def test_commit_and_reload_are_for_code_inside_a_container(volume, method):
    with pytest.raises(RuntimeError, match=rf"{method}\(\) can only be called .* inside"):
        getattr(volume, method)()


@sdk(since="1.7")
@warns("Volume.objects.create(experimental_options=)")
def test_experimental_options_are_warned_about(daemon):
    with pytest.warns(Warning, match="Volume's experimental_options have no effect"):
        modal.Volume.objects.create(unique(), experimental_options={"any": "thing"})

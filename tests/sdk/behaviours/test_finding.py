"""Names, tags, listing and environments."""

import modal
import modal.environments
import pytest
from modal.exception import AlreadyExistsError, ConflictError, NotFoundError

from support import covers, sdk, unique


def stop(api, sandbox) -> None:
    api.Sandbox.from_id(sandbox.object_id).terminate()
    sandbox.wait(raise_on_termination=False)


def listed(api, **filters) -> list[str]:
    return [sandbox.object_id for sandbox in api.Sandbox.list(**filters)]


@covers("Sandbox.create(name=)", "Sandbox.from_name", evidence="tested docs")
def test_a_name_belongs_to_one_running_sandbox_of_an_app(api, daemon, create):
    app, name = daemon.app().name, "Work_er-1." + "x" * 54
    first = create(name=name)
    assert api.Sandbox.from_name(app, name).object_id == first.object_id
    with pytest.raises(AlreadyExistsError, match="already exists"):
        create(name=name)
    assert create(name=name, app=modal.App.lookup(unique(), create_if_missing=True)).object_id

    stop(api, first)
    with pytest.raises(NotFoundError, match="not found"):
        api.Sandbox.from_name(app, name)
    second = create(name=name)
    assert api.Sandbox.from_name(app, name).object_id == second.object_id


@sdk(since="1.7")
@covers("Sandbox.from_name", evidence="sdk")
def test_a_name_can_fall_back_to_the_latest_finished_sandbox(api, daemon, create):
    for code in (1, 2):
        create("sh", "-c", f"exit {code}", name="job").wait()
    assert api.Sandbox.from_name(daemon.app().name, "job", include_terminated=True).poll() == 2


@sdk(backend="v2")
@covers("Sandbox._experimental_set_name", evidence="sdk")
def test_a_running_sandbox_can_be_given_a_free_name(api, daemon, create):
    create(name="taken")
    sb = create()
    with pytest.raises(AlreadyExistsError):
        sb._experimental_set_name("taken")
    sb._experimental_set_name("free")
    assert api.Sandbox.from_name(daemon.app().name, "free").object_id == sb.object_id


@covers("Sandbox.get_tags", "Sandbox.set_tags", evidence="tested sdk")
def test_set_tags_replaces_them_all_until_the_sandbox_ends(api, sb):
    assert sb.get_tags() == {}
    sb.set_tags({"a": "1", "b": "2"})
    sb.set_tags({"b": "ü" * 5000, "c": ""})
    stop(api, sb)
    with pytest.raises(ConflictError):
        sb.set_tags({})
    assert sb.get_tags() == {"b": "ü" * 5000, "c": ""}


@sdk(since="1.4")
@covers("Sandbox.create(tags=)", evidence="tested")
def test_tags_can_be_given_at_create(create):
    assert create(tags={"kind": "test"}).get_tags() == {"kind": "test"}


@covers("Sandbox.list", evidence="tested")
def test_list_gives_the_running_sandboxes_that_carry_all_the_tags(api, daemon, create):
    both, one, ended = create(), create(), create()
    for sandbox in (both, ended):
        sandbox.set_tags({"a": "1", "b": "2"})
    one.set_tags({"a": "1", "b": "other"})
    stop(api, ended)
    create(app=modal.App.lookup(unique(), create_if_missing=True))

    app_id = daemon.app().app_id
    assert listed(api, app_id=app_id) == [one.object_id, both.object_id]
    assert listed(api, app_id=app_id, tags={"a": "1", "b": "2"}) == [both.object_id]
    assert listed(api, app_id=app_id, tags={"c": "3"}) == []


@pytest.mark.slow
def test_list_pages_through_many_sandboxes_without_gaps_or_repeats(api, daemon, create):
    made = [create(block_network=True).object_id for _ in range(105)]
    assert listed(api, app_id=daemon.app().app_id) == made[::-1]


@covers("App.lookup(environment_name=)", evidence="sdk")
@pytest.mark.filterwarnings("ignore:.*Listing Sandboxes without")
def test_environments_keep_apps_and_their_sandboxes_apart(api, daemon, create, monkeypatch):
    environment, name = unique("env"), daemon.app().name
    modal.environments.create_environment(environment)
    app = api.App.lookup(name, environment_name=environment, create_if_missing=True)
    assert app.app_id != daemon.app().app_id

    there, here = create(app=app, name="same"), create(name="same")
    found = api.Sandbox.from_name(name, "same", environment_name=environment)
    assert found.object_id == there.object_id
    assert here.object_id in listed(api) and there.object_id not in listed(api)
    monkeypatch.setenv("MODAL_ENVIRONMENT", environment)
    assert listed(api) == [there.object_id]

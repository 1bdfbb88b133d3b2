"""Named and inline secrets."""

import modal
import pytest
from modal.exception import AlreadyExistsError, NotFoundError

from support import covers, sdk, sh, unique


@pytest.fixture
def name(api) -> str:
    """The name of a new secret that holds A and B."""
    name = unique("secret")
    api.Secret.objects.create(name, {"A": "named-a", "B": "named-b"})
    return name


def seen_with(sandbox, *secrets) -> str:
    return sh(sandbox, 'printf "%s,%s" "$A" "$B"', secrets=list(secrets)).out


@covers("Secret.objects.create", "Secret.from_name", evidence="tested")
def test_a_named_secret_reaches_a_sandbox_or_one_exec(create, sb, name):
    assert seen_with(create(secrets=[modal.Secret.from_name(name)])) == "named-a,named-b"
    assert seen_with(sb, modal.Secret.from_name(name)) == "named-a,named-b"
    assert seen_with(sb) == ","


# Version 1.6 sends inline secrets apart from named ones, so their order is lost on the way.
@sdk(since="1.7")
@covers("Secret.from_dict", evidence="sdk")
def test_named_and_inline_secrets_apply_in_the_order_given(create, name):
    named, inline = modal.Secret.from_name(name), modal.Secret.from_dict({"A": "inline"})
    assert seen_with(create(secrets=[named, inline])) == "inline,named-b"
    assert seen_with(create(secrets=[inline, named])) == "named-a,named-b"


@covers("Secret.from_local_environ", "Secret.from_dotenv", evidence="sdk")
def test_secrets_come_from_the_environment_and_from_a_dotenv_file(sb, monkeypatch, tmp_path):
    monkeypatch.setenv("A", "two\nlines = ü")
    (tmp_path / ".env").write_text("B=from a file\n")
    secrets = modal.Secret.from_local_environ(["A"]), modal.Secret.from_dotenv(tmp_path)
    assert seen_with(sb, *secrets) == "two\nlines = ü,from a file"


def test_a_missing_secret_or_key_is_not_found(api, name):
    with pytest.raises(NotFoundError, match="no-such-secret"):
        api.Secret.from_name("no-such-secret").hydrate()
    with pytest.raises(NotFoundError, match="MISSING_KEY"):
        api.Secret.from_name(name, required_keys=["A", "MISSING_KEY"]).hydrate()
    assert api.Secret.from_name(name, required_keys=["A"]).hydrate().object_id.startswith("st-")


def test_creating_a_secret_again_never_overwrites_it(api, sb, name):
    with pytest.raises(AlreadyExistsError):
        api.Secret.objects.create(name, {"A": "other"})
    api.Secret.objects.create(name, {"A": "other"}, allow_existing=True)
    assert seen_with(sb, modal.Secret.from_name(name)) == "named-a,named-b"


@sdk(since="1.4")
@covers("Secret.update", evidence="sdk")
def test_update_changes_only_the_given_keys(api, sb, name):
    api.Secret.from_name(name).update({"B": "updated"})
    assert seen_with(sb, modal.Secret.from_name(name)) == "named-a,updated"


@covers("Secret.objects.list", "Secret.objects.delete", evidence="sdk")
@covers("Secret.info", "Secret.name", "Secret.hydrate", evidence="sdk")
def test_secrets_are_listed_newest_first_until_they_are_deleted(api, name):
    newer = unique("secret")
    api.Secret.objects.create(newer, {"A": "1"})
    assert [secret.name for secret in api.Secret.objects.list(max_objects=2)] == [newer, name]
    infos = [api.Secret.from_name(each).hydrate().info() for each in (name, newer)]
    assert infos[0].name == name and infos[0].created_at < infos[1].created_at

    api.Secret.objects.delete(newer)
    assert newer not in [secret.name for secret in api.Secret.objects.list()]
    with pytest.raises(NotFoundError):
        api.Secret.objects.delete(newer)
    api.Secret.objects.delete(newer, allow_missing=True)

"""What every kind of handle has, and the image methods that the SDK carries out by itself."""

import modal
import pytest

from support import BUSYBOX, covers, sdk, sh, unique


def make(daemon, kind: str):
    name = unique()
    match kind:
        case "Sandbox":
            return daemon.create()
        case "Image":
            return modal.Image.from_registry(BUSYBOX).build(daemon.app())
        case "Volume" | "Dict" | "Queue":
            return getattr(modal, kind).from_name(name, create_if_missing=True)
        case "Secret":
            modal.Secret.objects.create(name, {"A": "a"})
            return modal.Secret.from_name(name)


def handle(kind: str, prefix: str):
    members = ("hydrate", "object_id", "client", "get_dashboard_url")
    marks = covers(*(f"{kind}.{member}" for member in members), evidence="sdk")
    return pytest.param(kind, prefix, marks=marks, id=kind)


@sdk(since="1.4")
@pytest.mark.parametrize(
    ("kind", "prefix"),
    [
        handle("Sandbox", "sb-"),
        handle("Image", "im-"),
        handle("Volume", "vo-"),
        handle("Secret", "st-"),
        handle("Dict", "di-"),
        handle("Queue", "qu-"),
    ],
)
def test_a_hydrated_handle_has_an_id_and_a_client(daemon, kind, prefix):
    made = make(daemon, kind).hydrate()
    assert made.object_id.startswith(prefix)
    assert modal.App.lookup(daemon.app().name, client=made.client).app_id == daemon.app().app_id
    assert made.get_dashboard_url().endswith(made.object_id)


@sdk(since="1.7")
@covers("Image.pipe", "Image.imports", evidence="sdk")
def test_pipe_applies_a_recipe_and_imports_forgives_what_only_the_image_has(daemon):
    image = modal.Image.from_registry(BUSYBOX).pipe(lambda base: base.env({"PIPED": "yes"}))
    with image.imports():
        __import__("only_in_the_image")
    assert sh(daemon.create(image=image), "echo $PIPED").out == "yes\n"

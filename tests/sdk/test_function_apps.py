"""Running and deploying apps that have functions, and what is refused of them."""

import time

import modal
import pytest
from modal.exception import NotFoundError, RemoteError, UnimplementedError

from support import covers, sdk, unique
from support.functions import load

pytestmark = sdk(since="1.4.3")


@covers("modal run", evidence="sdk docs")
def test_modal_run_shows_what_a_function_prints(python_daemon):
    source = """
        import sys, modal
        app = modal.App()

        @app.function()
        def shout(word):
            print(f"out: {word}")
            print(f"err: {word}", file=sys.stderr)
            return word.upper()

        @app.local_entrypoint()
        def main(word: str):
            print(shout.remote(word))
    """
    program = python_daemon.host.write("shouting.py", source)
    result = python_daemon.modal("run", program, "--word", "hello")
    for line in ("out: hello", "err: hello", "HELLO"):
        assert line in result.out + result.err


def test_a_serialized_function_carries_its_closure(python_daemon):
    app, offset = modal.App(), 40

    @app.function(serialized=True)
    def shift(number, pause=0):
        time.sleep(pause)
        return number + offset

    with app.run():
        assert shift.remote(2) == 42
        unfinished = shift.spawn(1, pause=1000)
    with pytest.raises(RemoteError, match="app was stopped"):
        unfinished.get()


def test_a_failed_import_reaches_every_waiting_input(python_daemon):
    python_daemon.python("""
        import modal
        app = modal.App()
        if not modal.is_local():
            import not_in_the_image

        @app.function(max_containers=1)
        def broken(): ...

        if __name__ == "__main__":
            import pytest
            with app.run():
                for call in [broken.spawn(), broken.spawn()]:
                    with pytest.raises(ModuleNotFoundError, match="not_in_the_image"):
                        call.get()
    """)


@covers("modal deploy", "App.deploy", "Function.from_name", evidence="sdk docs")
def test_a_deploy_replaces_the_last_one_only_if_it_succeeds(python_daemon):
    name = unique()
    source = f"""
        import modal
        app = modal.App({name!r})

        @app.function()
        def version():
            return "first"

        @app.function()
        def dropped(): ...
    """
    python_daemon.modal("deploy", python_daemon.host.write("versions.py", source))
    version = modal.Function.from_name(name, "version")
    assert version.remote() == "first"

    def deploy(answer, **options):
        app = modal.App(name)
        app.function(name="version", serialized=True)(lambda: answer)
        app.function(name="other", serialized=True, **options)(lambda: None)
        app.deploy()

    with pytest.raises(UnimplementedError):
        deploy("refused", enable_memory_snapshot=True)
    assert version.remote() == "first"
    deploy("second")
    assert version.remote() == "second"
    for app_name, function_name in [(name, "dropped"), (unique(), "version")]:
        with pytest.raises(NotFoundError):
            modal.Function.from_name(app_name, function_name).hydrate()


def a_function(**options):
    def define(app):
        app.function(name="function", serialized=True, **options)(lambda: None)

    return define


@pytest.mark.parametrize(
    ("define", "name"),
    [
        (a_function(enable_memory_snapshot=True), "memory snapshots"),
        (a_function(gpu="T4"), "GPU"),
        (a_function(gpu=["T4", "L4"]), "GPU"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_rest_of_functions_is_refused_by_name(python_daemon, define, name):
    app = modal.App()
    define(app)
    with pytest.raises(UnimplementedError, match=name), app.run():
        pass


@sdk(since="1.6.1")
def test_an_option_without_local_meaning_is_warned_about(python_daemon):
    app = modal.App()
    a_function(cloud="aws", max_containers=65, region="eu")(app)
    with pytest.warns(Warning) as caught, app.run():
        pass
    texts = " ".join(str(warning.message) for warning in caught)
    assert "cloud= has no effect" in texts and "region=" in texts
    assert "at most 64 containers" in texts


@pytest.mark.slow
@covers("modal shell", evidence="sdk")
def test_a_shell_in_a_function_has_what_the_function_has(python_daemon):
    command = "python -c 'import modal, os, sample_functions; print(os.getcwd(), modal.__file__)'"
    target = f"{load('sample_functions').__file__}::add"
    out = python_daemon.modal("shell", target, "--no-pty", "-c", command).out
    assert "/root /pkg/modal/__init__.py" in out

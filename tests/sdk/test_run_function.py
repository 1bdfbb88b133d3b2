"""`Image.run_function`."""

import modal
import pytest

from support import covers, sdk, unique
from support.functions import load

pytestmark = [sdk(since="1.4.3"), pytest.mark.slow]


@covers("Image.run_function", evidence="sdk docs")
def test_what_a_function_writes_is_a_cached_layer_with_nothing_of_the_sdk(python_daemon):
    word, step = unique(), load("sample_build").write_mark
    volume = modal.Volume.from_name(unique(), create_if_missing=True)
    options = {"env": {"WORD": word}, "volumes": {"/v": volume}}

    def read(path, **more):
        image = modal.Image.debian_slim().run_function(step, args=[path], **options, **more)
        script = f"cat {path}; ls -d /pkg /__modal/deps /root/sample_build.py /v/* 2>/dev/null"
        return python_daemon.create("sh", "-c", script, image=image).stdout.read().split()

    seen, nonce, *leftovers = read("/mark")
    assert leftovers == []
    assert seen == word and b"".join(volume.read_file("mark")) == word.encode()
    assert read("/mark") == [word, nonce]
    assert read("/other")[1] != nonce
    assert read("/mark", force_build=True)[1] != nonce


def test_an_exception_fails_the_build_and_is_logged(python_daemon):
    result = python_daemon.python(
        f"""
        import modal

        def step():
            raise KeyError({unique()!r} and "no weights")

        if __name__ == "__main__":
            with modal.enable_output():
                app = modal.App.lookup("built", create_if_missing=True)
                modal.Image.debian_slim().run_function(step).build(app)
        """,
        check=False,
    )
    assert "KeyError: 'no weights'" in result.out + result.err
    assert "it raised an exception" in result.err

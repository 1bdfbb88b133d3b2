"""`Volume.commit` and `Volume.reload`, which code in a function's container calls."""

from pathlib import Path

import modal
import pytest

from support import covers
from support.volumes import new_volume, texts, upload


@covers("Volume.commit", "Volume.reload", evidence="sdk docs")
def test_a_function_commits_with_files_open_and_reloads_without(python_daemon):
    app, volume, elsewhere = modal.App(), new_volume(), new_volume()
    names = volume.name, elsewhere.name

    @app.function(serialized=True, volumes={"/v": volume}, max_containers=1)
    def step(action):
        volume, elsewhere = map(modal.Volume.from_name, names)
        if action == "reload":
            volume.reload()
        elif action == "elsewhere":
            elsewhere.commit()
        elif action != "look":
            with open("/v/own", "w", buffering=1) as file:
                file.write(f"{action}\n")
                volume.commit() if action == "commit" else volume.reload()
        return sorted(path.name for path in Path("/v").iterdir())

    with app.run():
        assert step.remote("commit") == ["own"]
        assert texts(volume) == {"own": "commit\n"}
        upload(volume, {"uploaded": ""})
        assert step.remote("look") == ["own"]
        with pytest.raises(RuntimeError, match="there are open files"):
            step.remote("reload with a file open")
        assert step.remote("reload") == ["own", "uploaded"]
        with pytest.raises(RuntimeError, match="not mounted in this container"):
            step.remote("elsewhere")


def test_modal_run_of_a_function_with_a_volume_ends_in_silence(python_daemon):
    volume = new_volume()
    source = f"""
        import modal
        app = modal.App()

        @app.function(volumes={{"/v": modal.Volume.from_name("{volume.name}")}})
        def write():
            open("/v/file", "w").write("1")
    """
    result = python_daemon.modal("run", python_daemon.host.write("writes_a_file.py", source))
    assert "commit failed" not in result.out + result.err
    assert texts(volume) == {"file": "1"}

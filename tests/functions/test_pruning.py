"""`sandlot image prune` spares deployed apps. A shell script stands in for Python."""

import re

import modal
import pytest
from modal.exception import RemoteError

from support import unique
from support.false_python import BASE, import_base
from support.images import listed


def deploy(host) -> str:
    image = modal.Image.from_registry(BASE).run_commands("echo built > /built")
    image = image.add_local_file(host.write("local", "local\n"), "/local")
    app = modal.App(unique())
    app.function(name="look", image=image, serialized=True)(lambda: None)
    app.deploy()
    return app.name


def found_by(app_name: str) -> str:
    with pytest.raises(RemoteError) as failure:
        modal.Function.from_name(app_name, "look").remote()
    found = re.search(r"found built local \S+", str(failure.value))
    assert found, failure.value
    return found[0]


@pytest.mark.slow
def test_a_deployed_function_keeps_all_that_it_starts_with_until_its_app_stops(host):
    import_base(host)
    daemon = host.serve()
    name = deploy(host)
    before = found_by(name)
    daemon.stop()
    host.cli("image", "prune", "--all")
    daemon = host.serve("--offline")
    assert found_by(name) == before

    daemon.modal("app", "stop", "--yes", name)
    host.cli("image", "prune", "--all")
    assert {image["origin"] for image in listed(host, "--all")} == {"imported"}
    # This daemon's dependencies have gone too, and are fetched again.
    assert found_by(deploy(host)) != before

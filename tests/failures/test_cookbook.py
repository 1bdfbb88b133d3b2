"""The recipes of docs/failures.md print what it says, and `explain` tells what it shows."""

import json
import os
import re

import pytest

from support import BINARY, REPO
from support.cookbook import ENDINGS, RECIPES
from support.warm import warm_python

each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.title)


@pytest.fixture
def reader(host):
    """A host as the reader has it: `sandlot` on the PATH, a busybox image, the npm package."""
    host.cli("image", "import", "busybox", host.folder / "busybox.tar")
    for folder, name, target in [
        ("bin", "sandlot", BINARY),
        ("node_modules", "modal", REPO / "tests/js/node_modules/modal-0.11.2"),
    ]:
        (host.folder / folder).mkdir()
        (host.folder / folder / name).symlink_to(target)
    host.env["PATH"] = f"{host.folder / 'bin'}{os.pathsep}{host.env['PATH']}"
    return host


def without_measurements(text):
    text = re.sub(r"(after |used |throttled |\+)[\d.]+m?s", r"\1TIME", text)
    text = re.sub(r"(peak) .*", r"\1", text).replace("█", "")
    return [" ".join(line.split()) for line in text.splitlines() if line.strip()]


def follow(reader, recipe, language, interpreter, file_name):
    script = reader.write(file_name, recipe.program(language))
    result = reader.cli("run", "--fail-on-leak", *recipe.options, "--", *interpreter, script)
    assert result.out.splitlines() == recipe.prints(language) != []

    shown = without_measurements(recipe.blocks["text"])
    told = without_measurements(reader.cli("explain").out)
    assert [line for line in told if line in shown] == shown, told


@each_recipe
def test_python(reader, recipe):
    follow(reader, recipe, "python", warm_python(), "recipe.py")


@pytest.mark.slow
@each_recipe
def test_javascript(reader, recipe):
    follow(reader, recipe, "js", ["node"], "recipe.mjs")


@pytest.mark.slow
def test_javascript_sees_each_reason_as_the_table_has_it(reader):
    endings = [ending for ending in ENDINGS if ending.running_exec != "never starts"]
    program = RECIPES[0]._replace(blocks={"js": ""}).program("js")
    program += """
        for (const reason of JSON.parse(process.argv[2])) {
          const sb = await modal.sandboxes.create(app, image);
          const sleep = await sb.exec(["sleep", "600"]);
          sandlot("kill", sb.sandboxId, "--reason", reason);
          const seen = await sleep.wait().catch((error) => error.code === 9 ? "error" : error);
          console.log(reason, await sb.wait(), seen);
        }
    """
    reasons = json.dumps([ending.reason for ending in endings])
    out = reader.cli("run", "--", "node", reader.write("reasons.mjs", program), reasons).out
    assert out.splitlines() == [f"{it.reason} {it.code} {it.running_exec}" for it in endings]

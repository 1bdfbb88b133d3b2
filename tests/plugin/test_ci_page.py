"""What docs/ci.md gives to copy, and our own release workflow."""

import re

import pytest

from support import BUILD_DIR, BUSYBOX, REPO, base_env, run

pytestmark = pytest.mark.slow


def examples(language: str) -> list[str]:
    return re.findall(rf"```{language}\n(.*?)```", (REPO / "docs/ci.md").read_text(), re.S)


def test_actionlint_accepts_the_workflow():
    (workflow,) = examples("yaml")
    actionlint = BUILD_DIR / "actionlint/bin/actionlint"
    assert run([actionlint, "-"], input=workflow, env=base_env()).out == ""


def test_actionlint_accepts_the_release_workflow():
    workflow = REPO / ".github/workflows/release.yml"
    assert run([BUILD_DIR / "actionlint/bin/actionlint", workflow], env=base_env()).out == ""


def test_the_vitest_setup_runs_its_test(host):
    for source in examples("js"):
        name = source.splitlines()[0].removeprefix("// ")
        host.write(name, source.replace("debian:bookworm", BUSYBOX))
    (host.folder / "node_modules").symlink_to(REPO / "tests/plugin/vitest/node_modules")
    (host.folder / "bin").mkdir()
    (host.folder / "bin/sandlot").symlink_to(host.command()[0])
    env = host.env | {"PATH": f"{host.folder / 'bin'}:{host.env['PATH']}", "NO_COLOR": "1"}
    result = run(["node_modules/.bin/vitest", "run"], env=env, cwd=host.folder)
    assert re.search(r"Tests\s+1 passed", result.out), result.out

"""Fills the generated tables of docs/compatibility.md, from the field tables and test markers.

It fails if a public member of the SDK has no test, or if docs/behaviour.md names a test that does
not exist. With --check it writes nothing, and fails if the page is out of date.
"""

import contextlib
import difflib
import io
import os
import re
import sys
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

import pytest

REPO = Path(__file__).resolve().parents[1]
PAGE = REPO / "docs/compatibility.md"
PYTHON_SDKS = ["1.3.2", "1.4.3", "1.6.1", "1.7.1"]
OUTCOMES = {"covers": "works", "warns": "warned", "refuses": "refused"}
STRONGEST_FIRST = ["tested", "sdk", "docs", "reported", "unknown"]

# How users reach each class whose public members all need a test.
WALKED = {
    "Sandbox": "modal:Sandbox",
    "Sandbox.filesystem": "modal.sandbox._filesystem:_SandboxFilesystem",
    "Sandbox.processes": "modal.sandbox:ProcessManager",
    "Sandbox.events": "modal.sandbox._events:_SandboxEvents",
    "Sandbox.logs": "modal._logs_manager:_SandboxLogsManager",
    "Sandbox._experimental_sidecars": "modal.sandbox:SidecarManager",
    "SidecarContainer": "modal.sandbox:SidecarContainer",
    "ContainerProcess": "modal.container_process:ContainerProcess",
    "Image": "modal:Image",
    "Image.objects": "modal.image:ImageManager",
    "Volume": "modal:Volume",
    "Volume.objects": "modal.volume:VolumeManager",
    "Dict": "modal:Dict",
    "Dict.objects": "modal.dict:DictManager",
    "Queue": "modal:Queue",
    "Queue.objects": "modal.queue:QueueManager",
    "Secret": "modal:Secret",
    "Secret.objects": "modal.secret:SecretManager",
}


@dataclass
class Call:
    outcomes: set[str] = field(default_factory=set)
    evidence: set[str] = field(default_factory=set)
    sdks: set[str] = field(default_factory=set)


class Suite:
    """A pytest plugin that notes each test, before those for other SDK versions are deselected."""

    def __init__(self) -> None:
        self.tests: set[str] = set()
        self.calls: defaultdict[str, Call] = defaultdict(Call)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self.tests.add(item.name.partition("[")[0])
        for marker in item.iter_markers():
            for name in marker.args if marker.name in OUTCOMES else ():
                call = self.calls[name]
                call.outcomes.add(OUTCOMES[marker.name])
                call.evidence.update(marker.kwargs.get("evidence", "").split())
                call.sdks.update(sdks_of(item))


def sdks_of(item: pytest.Item) -> Iterator[str]:
    def numbers(version: str) -> list[int]:
        return [int(part) for part in version.split(".")]

    # Only tests/sdk runs on the older ones.
    for version in PYTHON_SDKS if item.nodeid.startswith("tests/sdk/") else PYTHON_SDKS[-1:]:
        backends = [None, "v1", "v2"] if numbers(version) >= [1, 6] else [None, "v1"]
        if all(
            numbers(limit.kwargs["since"]) <= numbers(version) < numbers(limit.kwargs["before"])
            and limit.kwargs["backend"] in backends
            for limit in item.iter_markers("sdk")
        ):
            yield version


def collect() -> Suite:
    suite = Suite()
    # This runs before the tests' tools are installed, so a test module that needs one to load
    # must fail on every machine.
    os.environ["PATH"] = ""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        code = pytest.main(["--collect-only", "-qq", str(REPO / "tests")], plugins=[suite])
    if code != pytest.ExitCode.OK:
        sys.exit(output.getvalue())
    return suite


def public_members() -> Iterator[str]:
    for path, location in WALKED.items():
        module, name = location.split(":")
        for member in dir(getattr(import_module(module), name)):
            is_public = member.startswith("_experimental") or not member.startswith("_")
            if is_public and f"{path}.{member}" not in WALKED:
                yield f"{path}.{member}"


def gaps(suite: Suite) -> Iterator[str]:
    for member in sorted(set(public_members()) - set(suite.calls)):
        yield f"no test is marked as covering or refusing {member}"
    named = re.findall(r"`(test_\w+)`", (REPO / "docs/behaviour.md").read_text())
    for test in sorted(set(named) - suite.tests):
        yield f"docs/behaviour.md names {test}, which does not exist"


def code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def table(heading: list[str], rows: Iterable[list[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def calls_table(suite: Suite) -> str:
    """Calls of one owner share a row when all else is the same."""
    rows: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for name, call in sorted(suite.calls.items(), key=lambda entry: entry[0].lower()):
        parts = re.fullmatch(r"([\w.]+)\.(\w+(?:\(.*\))?)|(modal) (.+)", name)
        owner, member = filter(None, parts.groups()) if parts else ("modal", name)
        oldest, newest = min(call.sdks), max(call.sdks)
        rows[
            "`modal` command" if name.startswith("modal ") else f"`{owner}`",
            ", ".join(outcome for outcome in OUTCOMES.values() if outcome in call.outcomes),
            oldest if oldest == newest else f"{oldest} to {newest}",
            ", ".join(sorted(call.evidence, key=STRONGEST_FIRST.index)),
        ].append(member)
    ordered = sorted(rows.items(), key=lambda row: (row[0][0].lower(), row[0][1] != "works"))
    return table(
        ["Of", "Calls", "Here", "Tested on", "Evidence"],
        ([owner, code(members), *rest] for (owner, *rest), members in ordered),
    )


def fields_table(kind: str) -> str:
    """The fields of this class, by the text that the user gets."""
    by_text: defaultdict[str, list[str]] = defaultdict(list)
    for file in sorted((REPO / "crates/server/fields").glob("*.toml")):
        for classes in tomllib.loads(file.read_text()).values():
            for name, text in classes.get(kind, {}).items():
                by_text[text].append(name)
    rows = ([code(dict.fromkeys(names)), text] for text, names in by_text.items())
    return table(["Field", "Message"], rows)


def strict_table() -> str:
    rows = tomllib.loads((REPO / "crates/parity/differences.toml").read_text()).values()
    return table(
        ["Input", "With `--strict`", "Finding without it", "Evidence"],
        ([row["input"], row["on_modal"], row["seen"], row["evidence"]] for row in rows),
    )


def main() -> None:
    suite = collect()
    if missing := list(gaps(suite)):
        sys.exit("\n".join(missing))
    tables = {"calls": calls_table(suite)} | {k: fields_table(k) for k in ("warned", "refused")}
    tables["strict"] = strict_table()
    old = PAGE.read_text()
    new = re.sub(
        r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)",
        lambda part: f"{part[1]}\n{tables[part[2]]}\n{part[3]}",
        old,
        flags=re.DOTALL,
    )
    if sys.argv[1:] != ["--check"]:
        PAGE.write_text(new)
    elif new != old:
        sys.stderr.writelines(difflib.unified_diff(old.splitlines(True), new.splitlines(True)))
        sys.exit("docs/compatibility.md is out of date: run `make docs`")


if __name__ == "__main__":
    main()

"""Reads docs/failures.md, so that tests can hold the product to it."""

import re
from typing import NamedTuple

from support.environment import REPO

TEXT = (REPO / "docs/failures.md").read_text()


class Ending(NamedTuple):
    reason: str
    code: int
    is_error: bool
    wait: str
    running_exec: str


class Recipe(NamedTuple):
    title: str
    options: list[str]
    blocks: dict[str, str]

    def program(self, language: str) -> str:
        return f"{_blocks(_PREAMBLE)[language]}\n{self.blocks[language]}"

    def prints(self, language: str) -> list[str]:
        return re.findall(r"→ (.*)", self.blocks[language])


def _section(title: str) -> str:
    return TEXT.split(f"\n## {title}\n")[1].split("\n## ")[0]


def _blocks(text: str) -> dict[str, str]:
    return dict(re.findall(r"^```(\w+)\n(.*?)^```$", text, re.M | re.S))


def _ending(row: str) -> Ending:
    reason, code, is_error, wait, running_exec = (cell.strip(" `") for cell in row.split("|"))
    return Ending(reason, int(code), is_error == "yes", wait, running_exec)


def _recipe(text: str) -> Recipe:
    named = re.search(r"^`(--.*)`$", text, re.M)
    words = named[1].split() if named else []
    options = [str(REPO / word) if word.startswith("examples/") else word for word in words]
    return Recipe(text.partition("\n")[0], options, _blocks(text))


_PREAMBLE, *_RECIPES = _section("Recipes").split("\n### ")
RECIPES = [_recipe(text) for text in _RECIPES]
ENDINGS = [
    _ending(row) for row in re.findall(r"^\|( `\w+` .*)\|$", _section("Termination reasons"), re.M)
]
SAMPLE_RULES = _blocks(_section("Fault rules"))["toml"]

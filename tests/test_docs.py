"""The docs point only at what exists."""

import re

import pytest

from support import REPO

PAGES = sorted([*REPO.glob("*.md"), *REPO.glob("*/README.md"), *REPO.glob("docs/**/*.md")])
PAGES = [page for page in PAGES if not page.parent.name.startswith(".")]
SOURCE_PATH = r"(?<![\w/.-])(?:crates|tests|proto|examples|scripts|bench|docs)/[\w./-]*[\w/]"


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPO)))
def test_links_and_source_paths_exist(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []
    assert [
        path for path in re.findall(SOURCE_PATH, prose(page)) if not (REPO / path).exists()
    ] == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", (REPO / "README.md").read_text()))
    assert {page.name for page in REPO.glob("docs/*.md")} - listed == set()

"""The manual's generated tables match the code, its tables are well formed, and its links resolve."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RELATIVE_LINK_PATTERN = r"\]\(([^)#:]+)[)#]"
ANCHOR_LINK_PATTERN = r"\]\(([^)#:]*)#([^)]+)\)"


def list_anchors(page):
    """Return the anchor that GitHub gives each heading of `page`."""
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_generated_tables_are_current(page):
    update_tables = runpy.run_path(str(ROOT / "docs/generate.py"))["update_tables"]
    text = page.read_text()
    assert update_tables(text) == text, "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    targets = re.findall(RELATIVE_LINK_PATTERN, page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_anchors_resolve(page):
    for target, anchor in re.findall(ANCHOR_LINK_PATTERN, page.read_text()):
        assert anchor in list_anchors(page.parent / target if target else page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_table_rows_have_as_many_cells_as_their_header(page):
    for table in re.findall(r"(?m)(?:^\|.*\n)+", page.read_text()):
        separator_counts = {len(re.findall(r"(?<!\\)\|", row)) for row in table.splitlines()}
        assert len(separator_counts) == 1, table

"""Every link in the manual leads to a file, and to a heading that is there."""

import re

import pytest

from tests.manual.pages import PAGES, ROOT, name_of, prose


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert not broken


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\((docs/[\w-]+\.md)", prose(ROOT / "README.md")))
    assert listed == {name_of(page) for page in (ROOT / "docs").glob("*.md")}

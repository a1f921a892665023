"""Every relative link in the Markdown files, and every docs page that the source names, exists."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
FROZEN = ROOT / "tests/compatibility/releases"


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """Return the anchors that GitHub makes of the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def exists(folder, link):
    path, _, anchor = link.partition("#")
    target = folder / path
    return target.exists() and (not anchor or anchor in anchors(target))


def broken_links(page):
    links = re.findall(r'(?:\]\(|src=")(?!https?://)([^)"]+)', prose(page))
    return [link for link in links if not exists(page.parent, page.name * link.startswith("#") + link)]


def test_a_missing_page_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("## The `plan`, again\n\n[a](#the-plan-again) [b](page.md#plan) [c](gone.md) [d](#gone)\n")
    assert broken_links(page) == ["page.md#plan", "gone.md", "#gone"]


def test_links_lead_somewhere():
    assert {str(page.relative_to(ROOT)): links for page in PAGES if (links := broken_links(page))} == {}


def test_the_readme_lists_every_page():
    index = (ROOT / "README.md").read_text()
    assert [page for page in (ROOT / "docs").rglob("*.md") if f"({page.relative_to(ROOT)})" not in index] == []


def test_the_pages_that_the_source_names_exist():
    folders = [ROOT / name for name in ("raygnn", "tests", "clusters", "jobs", "docs")]
    suffixes = {".py", ".yaml", ".yml", ".json", ".ipynb", ".html", ".jinja"}
    files = [file for folder in folders for file in folder.rglob("*") if file.suffix in suffixes]
    files = [file for file in files if FROZEN not in file.parents] + [ROOT / "Makefile"]
    pattern = r"(?<![\w/])docs/[\w/-]+\.(?:md|png|ipynb)(?:#[\w-]+)?"
    named = {link for file in files for link in re.findall(pattern, file.read_text())}
    assert named
    assert [link for link in named if not exists(ROOT, link)] == []

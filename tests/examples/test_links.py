"""Each link of the README, the changelog and the manual leads to a file and a heading."""

import re

from tests.forks import ROOT


def prose_of(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text(encoding="utf-8"))


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(target))
    return anchor in (re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings)


def test_no_link_is_dead_and_the_readme_lists_every_page():
    readme, manual = ROOT / "README.md", list(ROOT.glob("docs/*.md"))
    pages = [readme, ROOT / "CHANGELOG.md", *manual]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page))]
    assert not [(page.name, link) for page, link in links if not leads_somewhere(page, link)]
    assert all((readme, f"docs/{page.name}") in links for page in manual)

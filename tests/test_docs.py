"""Runs the manual's examples: a page's blocks tagged `test`, in order, in one scratch folder and home.

A block tagged `file=NAME` is written to that file first.
"""

import re
import subprocess
import sys

import pytest

from tests.support.peers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w+) (test|file=\S+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
RUNNERS = {"sh": ["bash", "-e", "-o", "pipefail", "-c"], "python": [sys.executable, "-c"]}


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_the_examples_run(host, page):
    for language, tag, code in BLOCK.findall(page.read_text()):
        if tag == "test":
            options = {"env": host.env | {"REPO": str(ROOT)}, "cwd": host.folder, "stdin": subprocess.DEVNULL}
            done = subprocess.run([*RUNNERS[language], code], capture_output=True, text=True, **options)
            assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"
        else:
            path = host.folder / tag.removeprefix("file=")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(code)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []

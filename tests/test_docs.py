"""Runs the manual's examples: a page's blocks tagged `test`, in order, in one scratch folder and home.

A block tagged `file=NAME` is written to that file first.
"""

import re
import subprocess
import sys

import pytest

from daemon_runtime.policy.builtins import ARGUMENTS
from tests.support.peers import ROOT
from tests.support.scripted_api import ScriptedApi, claude, use

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w+) (test|file=\S+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
RUNNERS = {"sh": ["bash", "-e", "-o", "pipefail", "-c"], "python": [sys.executable, "-c"]}
CODING_RECIPE = ROOT / "docs/coding-agent.md"
EXAMPLE_PAGES = [page for page in PAGES if BLOCK.search(page.read_text()) and page != CODING_RECIPE]


def run_examples(page, folder, env):
    options = {"env": env | {"REPO": str(ROOT)}, "cwd": folder, "stdin": subprocess.DEVNULL}
    for language, tag, code in BLOCK.findall(page.read_text()):
        if tag == "test":
            done = subprocess.run([*RUNNERS[language], code], capture_output=True, text=True, **options)
            assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"
        else:
            path = folder / tag.removeprefix("file=")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(code)


@pytest.mark.parametrize("page", EXAMPLE_PAGES, ids=lambda page: page.name)
def test_the_examples_run(host, page):
    host.stop_forking()
    run_examples(page, host.folder, host.env)


def test_the_coding_recipe_runs_with_the_real_client(host):
    claude()
    source = str(host.folder / "shop/cart.py")
    turns = [
        use("Read", file_path=source),
        use("Edit", file_path=source, old_string="price + count", new_string="price * count"),
        use("Bash", command="python3 test_cart.py && git switch -c fix && git commit -am 'Multiply by the count'"),
        use("Bash", command="grep -r API_KEY ."),
    ]
    with ScriptedApi(*turns, "Fixed.") as api:
        run_examples(CODING_RECIPE, host.folder, host.env | api.env(host.folder))
    *work, search = api.results()
    assert [it.is_error for it in work] == [False] * 3
    assert ".env" in search.text and "not-for-agents" not in search.text


def test_the_table_of_built_ins_has_their_arguments():
    section = (ROOT / "docs/grants.md").read_text().partition("## The built-ins' arguments")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \|(.*)", section, re.MULTILINE)
    assert {name: set(re.findall(r"`(.+?)`", cell)) for name, cell in rows} == ARGUMENTS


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

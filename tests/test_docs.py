"""The examples in the manual run, and its links lead somewhere."""

import multiprocessing
import os
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
README, MANUAL = ROOT / "README.md", sorted(ROOT.glob("docs/*.md"))
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def run(script):
    os.chdir(script.parent)
    runpy.run_path(str(script), run_name="__main__")


def examples(page):
    return "\n".join(BLOCK.findall(page.read_text()))


# test_packaging.py runs the README's.
@pytest.mark.parametrize("page", [page for page in MANUAL if examples(page)], ids=lambda page: page.name)
def test_examples_run_in_order_as_one_script(page, tmp_path, forks):
    script = tmp_path / "page.py"
    script.write_text(examples(page))
    process = multiprocessing.get_context(forks).Process(target=run, args=(script,))
    process.start()
    try:
        process.join(600)
        assert process.exitcode == 0
    finally:
        process.kill()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    links = [
        (page.name, page.parent / target if target else page, anchor)
        for page in (README, ROOT / "CHANGELOG.md", *MANUAL)
        for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", BLOCK.sub("", page.read_text()))
    ]
    assert any(anchor for _, _, anchor in links)
    assert [link for link in links if not link[1].exists()] == []
    assert [(page, anchor) for page, target, anchor in links if anchor and anchor not in anchors(target)] == []


def test_the_readme_leads_to_every_page():
    assert [page.name for page in MANUAL if f"](docs/{page.name})" not in README.read_text()] == []


def test_ci_runs_the_test_command_of_the_readme():
    commands = [line for line in README.read_text().splitlines() if "pip install" in line and "pytest" in line]
    assert len(commands) == 1
    assert commands[0] in (ROOT / ".ci" / "run").read_text()

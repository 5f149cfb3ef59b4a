"""Every snippet in the manual type-checks, the self-contained ones run, and the links hold."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integrations.web.process import ROOT, environment

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPETS = {
    f"{page.stem.lower()}_{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S), 1)
}
PROGRAMS = [name for name, code in SNIPPETS.items() if "sqlite://" in code and ".run(" in code]


def test_every_snippet_type_checks(tmp_path):
    files = [tmp_path / f"{name}.py" for name in SNIPPETS]
    for file in files:
        file.write_text(SNIPPETS[file.stem])
    command = [sys.executable, "-m", "mypy", "--config-file=", "--check-untyped-defs", *files]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert f"no issues found in {len(files)} source files" in done.stdout, done.stdout


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_on_sqlite_runs(name, tmp_path):
    command = [sys.executable, "-W", "error", "-c", SNIPPETS[name]]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\((docs/\w+\.md)", (ROOT / "README.md").read_text()))
    assert set(map(Path, listed)) == {page.relative_to(ROOT) for page in ROOT.glob("docs/*.md")}

"""Runs the examples of the README and of each page of the manual, as a reader would.

A page is one script, in a new process and an empty folder, with the page's own line numbers:

- `python` blocks run in order and share their variables.
- `sh` blocks run in bash, but for `make` and `pip` lines, which CI runs by themselves.
- A block marked `title="name"` is saved under that name.
- `given/<page>.py` runs first, and makes the files that the page takes to be the reader's own.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def statements(block):
    language = block.info.partition(" ")[0]
    if title := re.search(r'title="(.+)"', block.info):
        return [f"__import__('pathlib').Path({title[1]!r}).write_text({block.content!r})"]
    if language == "python":
        return block.content.splitlines()
    if language == "sh":
        commands = re.sub(r"(?m)^(make|pip) .*$", "", block.content)
        call = ["bash", "-euo", "pipefail", "-c", commands]
        return [f"__import__('subprocess').run({call!r}, check=True)"] if commands.strip() else []
    return []


def as_script(page):
    lines = []
    for token in MarkdownIt().parse(page.read_text(encoding="utf-8")):
        if token.type == "fence" and (code := statements(token)):
            lines += [""] * (token.map[0] + 1 - len(lines)) + code
    return "\n".join(lines)


@pytest.mark.examples
@pytest.mark.parametrize("page", [p for p in PAGES if as_script(p)], ids=lambda page: page.stem)
def test_the_examples_run(page, tmp_path):
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(as_script(page), encoding="utf-8")
    folder = tmp_path / "work"
    folder.mkdir()
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}
    given = Path(__file__).parent / "given" / f"{page.stem}.py"
    for file in filter(Path.exists, [given, script]):
        result = subprocess.run(
            [sys.executable, file], cwd=folder, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
        assert "JaxfluidWarning" not in result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!\w+://)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.+)$", file.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]

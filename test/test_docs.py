"""The manual stays true: its Python examples run, its commands parse and its links lead somewhere."""

import re
import shlex
import sys
import types
from pathlib import Path

import pytest

from quantir.cli.main import command_parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^```([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, *languages):
    """Each block's code, after enough blank lines for a traceback to give its line in the page."""
    text = page.read_text()
    return ["\n" * text.count("\n", 0, m.start(2)) + m[2] for m in FENCE.finditer(text) if m[1] in languages]


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each([page for page in PAGES if blocks(page, "python")])
def test_python_examples_run(page, tmp_path, monkeypatch):
    """A page's blocks share a namespace. One fenced as `python notest` is left out."""
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    for code in blocks(page, "python"):
        exec(compile(code, str(page), "exec"), vars(module))


@each([page for page in PAGES if any("\nquantir " in code for code in blocks(page, "sh"))])
def test_commands_parse(page):
    for line in "\n".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if line.startswith("quantir ") and "--help" not in line:
            _, command, *words = shlex.split(re.split(r" [|>] ", line)[0], comments=True)
            command_parser(command).parse_intermixed_args(words)


@each(PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []

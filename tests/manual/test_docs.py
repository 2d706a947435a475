"""Runs the Python examples of the manual, a page at a time, and compares their output with what the page shows."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BLOCK = re.compile(r"^```python\n(?P<code>.*?)^```(?:\n\n```text\n(?P<output>.*?)^```)?", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda page: page.name
)
def test_python_blocks_print_what_they_show(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    text = page.read_text("utf-8")
    namespace = {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        if "import torch" in block["code"]:
            pytest.importorskip("torch", reason="the rest of this page needs PyTorch")
        padding = "\n" * text.count("\n", 0, block.start("code"))  # Tracebacks then name the page's own lines.
        exec(compile(padding + block["code"], str(page), "exec"), namespace)
        printed = [line.rstrip() for line in capsys.readouterr().out.rstrip().splitlines()]
        if block["output"]:
            assert printed == block["output"].splitlines()
            continue
        # Each printed line is a later comment, in which an explanation may follow a colon or a comma.
        comments = iter(re.findall(r"# (.*)", block["code"]))
        for line in printed:
            is_shown = any(re.match(re.escape(line) + "($|[:,] )", comment) for comment in comments)
            assert is_shown, f"the block at line {len(padding)} prints {line!r}, but does not show it"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []

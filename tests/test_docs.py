"""The manual's code runs, and it lists every public name."""

import importlib
import re
import runpy

import pytest
from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SIGNATURE = re.compile(r"[(,]\s*\*,")
MODULES = (
    "opkit",
    "opkit.jax",
    "opkit.primitives",
    "opkit.testing",
    "opkit.torch",
    "opkit.transformers",
)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_the_code_of_a_page_runs(backend, monkeypatch, tmp_path, page):
    """As one program, on the page's own line numbers. What names "cuda" runs only there."""
    text, code = page.read_text(), ""
    for block in BLOCK.finditer(text):
        if not SIGNATURE.search(block[1]) and ('"cuda"' not in block[1] or backend.name == "cuda"):
            code += "\n" * (text.count("\n", 0, block.start(1)) - code.count("\n")) + block[1]
    (program := tmp_path / f"{page.stem}.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "docs/examples")
    monkeypatch.setenv("OPKIT_BACKEND", backend.name)
    runpy.run_path(str(program))


@pytest.mark.parametrize("module", MODULES)
def test_the_api_page_lists_just_the_public_names(module):
    section = (ROOT / "docs/api.md").read_text().split(f"\n## {module}\n")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (.*?) \|", section, re.MULTILINE)
    listed = [name for cell in cells for name in re.findall(r"`(\w+)", cell)]
    assert sorted(listed) == sorted(importlib.import_module(module).__all__)

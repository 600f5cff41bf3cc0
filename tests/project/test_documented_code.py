"""Runs the Python blocks of each guide, in order, as one program."""

import re
from pathlib import Path

import jax
import pytest

from jax_overlap import PeerGroup
from preview_support import needs_preview
from rewrite_support import needs_rewrite

pytestmark = pytest.mark.every_jax

DOCS = Path(__file__).parents[2] / "docs"
PAGES = ["reference/api.md", "guide/fp8.md", "guide/layers.md", "guide/converting.md"]
PAGES += ["guide/experts.md"]
PAGES += [pytest.param("guide/preview.md", marks=needs_preview)]
PAGES += [pytest.param(page, marks=needs_rewrite) for page in ("../README.md", "guide/rewrite.md")]


@pytest.mark.parametrize("page", PAGES)
def test_the_code_of_a_page_runs(page):
    text = (DOCS / page).read_text()
    blocks = list(re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    assert any("assert" in block[1] for block in blocks)
    namespace = {"__name__": "__main__"}
    try:
        # Leaving this block undoes the page's own set_mesh.
        with jax.set_mesh(None):
            for block in blocks:
                padding = "\n" * text.count("\n", 0, block.start(1))
                exec(compile(padding + block[1], DOCS / page, "exec"), namespace)
    finally:
        for value in namespace.values():
            if isinstance(value, PeerGroup):
                value.close()

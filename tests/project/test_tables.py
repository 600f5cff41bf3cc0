"""The tables of figures in the docs say what docs/results/ holds."""

import runpy
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
tables = types.SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/tables.py")))


@pytest.mark.parametrize("path", tables.PAGES, ids=lambda path: path.name)
def test_the_page_is_current(path):
    page = path.read_text(encoding="utf-8")
    assert page == tables.filled(page), "run python scripts/tables.py"


def test_each_table_stands_once():
    pages = "".join(path.read_text(encoding="utf-8") for path in tables.PAGES)
    assert sorted(at[2] for at in tables.MARKED.finditer(pages)) == sorted(tables.TABLES)


def test_a_stale_table_is_replaced_and_its_surroundings_stay():
    page = tables.filled("before\n<!-- table: host -->\nstale\n<!-- end -->\nafter\n")
    assert page.startswith("before\n") and page.endswith("after\n")
    assert "stale" not in page and "ratio-up-tp8" in page

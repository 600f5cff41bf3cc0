"""Scripts keep finding their names in `jax_overlap.bench`, and `tune` does without it."""

import importlib
import re
from pathlib import Path

import pytest

import jax_overlap

PUBLIC = """
arguments: add_common links options choose_rig require_writable split
mirror: Link LINKS Mirror own_workspace transfer
mirror_case: Variant mirror_cases MirrorCase
native: require_gpu load
plot: draw_rows
ranks_case: LINK ranks_cases RanksCase
reference: DTYPE Operands Form Mismatch workspace_elements noise draw compare check describe
report: rig_title print_report print_problems print_table grouped label microseconds ratio
    half_spread
results: FORWARD BACKWARD Timing Row write_rows read_rows TraceKey Traces write_traces
    read_traces
session: Options Lowerings Programs Case use_compilation_cache run
shapes: BUILT_IN ELEMENT_BYTES UsageError Shape read_shapes matches select
stopwatch: Key calls_per_burst Burst Stopwatch
timeline: MOST_TRACES draw_traces
"""


@pytest.mark.parametrize(
    "line", PUBLIC.replace("\n ", " ").strip().splitlines(), ids=lambda s: s.split(":")[0]
)
def test_each_public_name_is_importable(line):
    name, names = line.split(":")
    module = importlib.import_module(f"jax_overlap.bench.{name}")
    assert getattr(jax_overlap.bench, name) is module
    assert [each for each in names.split() if not hasattr(module, each)] == []


def test_measuring_and_tuning_import_nothing_above_them():
    root = Path(jax_overlap.__file__).parent
    files = [*root.glob("_measure/*.py"), *root.glob("_tuning/*.py"), root / "cli/tune.py"]
    upward = re.compile(r"^ *(from|import) jax_overlap(?!\._)", re.MULTILINE)
    assert [file.name for file in files if upward.search(file.read_text())] == []

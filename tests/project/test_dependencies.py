"""Imports and includes point down the order of the folders, and form no cycle."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# Lowest first. The parts on one line do not use each other.
PYTHON_ORDER = [
    "_base _launch",
    "_hlo",
    "_engines",
    "_peers _rewrite",
    "_op",
    "_layers _enabling.py",
    "nnx.py linen.py",
    "__init__.py",
    "_measure",
    "bench _tuning _doctor",
    "cli",
    "__main__.py",
]
NATIVE_ORDER = [
    "kernels/common",
    "kernels/protocol",
    "kernels/pipelined kernels/fused",
    "kernels/launch",
    "kernels/fused/sm90 kernels/quantize",
    "ffi/cuda",
    "ffi/transport",
    "ffi/engines",
    "ffi/group",
    "ffi/xla",
    "ffi/rig",
    "ffi/module.cc",
]
HOPPER = Path("kernels/fused/sm90")


def imports(package):
    """For each file of `package`, the files of it that it imports, wherever the statement is."""
    files = {}
    for path in package.rglob("*.py"):
        name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        files[name.removesuffix(".__init__")] = path.relative_to(package)

    def names(file):
        home = ".".join((package.name, *file.parent.parts))
        for node in ast.walk(ast.parse((package / file).read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), home)
                for alias in node.names:
                    module = f"{source}.{alias.name}"
                    yield module if module in files else source

    return {file: {files[name] for name in names(file) if name in files} for file in files.values()}


def includes(root):
    """For each native file, the files of the project that it includes."""
    files = [
        path
        for folder in ("ffi", "kernels")
        for path in (root / folder).rglob("*")
        if path.suffix in (".h", ".cc", ".cuh", ".cu")
    ]

    def included(file):
        for name in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', file.read_text(), re.MULTILINE):
            for found in (file.parent / name, root / name):
                if found.is_file():
                    yield found.resolve().relative_to(root.resolve())

    return {file.relative_to(root): set(included(file)) for file in files}


def against_the_order(graph, order):
    levels = {Path(part): level for level, line in enumerate(order) for part in line.split()}

    def part_of(file):
        part = next((part for part in (file, *file.parents) if part in levels), None)
        assert part, f"{file} has no place in the order at the top of {Path(__file__).name}"
        return part

    parts = {file: part_of(file) for file in graph}
    return sorted(
        f"{file} uses {other}"
        for file, used in graph.items()
        for other in used
        if part_of(other) != parts[file] and levels[part_of(other)] >= levels[parts[file]]
    )


def cycle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return [str(file) for file in reversed(error.args[1])]
    return []


def test_no_import_points_upward():
    assert against_the_order(imports(ROOT / "jax_overlap"), PYTHON_ORDER) == []


def test_imports_form_no_cycle():
    assert cycle_in(imports(ROOT / "jax_overlap")) == []


def test_no_include_points_upward():
    assert against_the_order(includes(ROOT), NATIVE_ORDER) == []


def test_includes_form_no_cycle():
    assert cycle_in(includes(ROOT)) == []


def test_hopper_stays_in_its_folder():
    graph = includes(ROOT)
    users = {file for file, used in graph.items() if any(HOPPER in u.parents for u in used)}
    assert users and [file for file in users if HOPPER not in file.parents] == []


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    "statement",
    [
        "import package.high.b as b",
        "from package.high import b",
        "from ..high.b import name",
        "def late():\n    from package.high.b import name",
        "if TYPE_CHECKING:\n    from package.high.b import name",
    ],
)
def test_an_upward_import_is_found_however_it_is_written(tmp_path, statement):
    write(tmp_path / "package", {"low/a.py": statement, "high/b.py": "from package.low import a"})
    graph = imports(tmp_path / "package")
    assert against_the_order(graph, ["low", "high"]) == ["low/a.py uses high/b.py"]
    assert len(against_the_order(graph, ["low high"])) == 2
    assert set(cycle_in(graph)) == {"low/a.py", "high/b.py"}


@pytest.mark.parametrize("name", ['"ffi/b.h"', "<ffi/b.h>", '"../ffi/b.h"'])
def test_an_upward_include_is_found_however_it_is_written(tmp_path, name):
    write(tmp_path, {"kernels/a.cuh": f"#include <map>\n#include {name}", "ffi/b.h": ""})
    found = against_the_order(includes(tmp_path), ["kernels", "ffi"])
    assert found == ["kernels/a.cuh uses ffi/b.h"]

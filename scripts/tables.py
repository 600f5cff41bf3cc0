"""Fills the tables of figures in the README and the performance page from docs/results/.

A table stands between the lines `<!-- table: NAME -->` and `<!-- end -->`. Run this script after a
result changes, then read the sentences around the tables that changed.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean, mean, median
from typing import Any

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "docs/reference/performance.md"]
MARKED = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)

Row = dict[str, Any]
Table = Iterator[list[str]]  # The header comes first.

_CLASSES = ("compute", "link", "balanced", "serving", "latency")
_STOCK, _REWRITTEN = "stock XLA, estimated", "stock with rewrite=True"


def load(file: str, **wanted: object) -> list[Row]:
    """The rows of a result that have the wanted fields."""
    rows = json.loads((ROOT / f"docs/results/{file}.json").read_text(encoding="utf-8"))
    rows = [row for row in rows if wanted.items() <= row.items()]
    if not rows or any(row.get("error") for row in rows):
        raise ValueError(f"{file}.json has no rows, or failed ones, with {wanted}")
    return rows


def steps(file: str, **wanted: object) -> dict[str, dict[str, float]]:
    """The time of each variant of each step."""
    times: dict[str, dict[str, float]] = {}
    for row in load(file, **wanted):
        name = f"{row['step'].capitalize()}, {row['batch'] * row['sequence']:,}"
        times.setdefault(name, {})[row["variant"]] = row["block_us"]
    return times


def summary(ratios: list[float], digits: int = 2) -> str:
    return f"{geometric_mean(ratios):.{digits}f} ({max(ratios):.{digits}f})"


def over(field: str, file: str, **wanted: object) -> str:
    """Leaves out packets over `pcie`, which on the mirror do not cross it."""
    rows = [row for row in load(file, **wanted) if row["link"] != "pcie" or row["crosses_link"]]
    return summary([row[f"over_{field}"] for row in rows])


def span(values: list[float], form: str) -> str:
    return " to ".join(dict.fromkeys(format(end, form) for end in (min(values), max(values))))


def headline() -> Table:
    yield ["a block of Llama 3 70B, 8 ranks", "time over stock XLA's"]
    times = steps("llama3-70b")
    for name in ("Training, 8,192", "Serving, 2,048", "Serving, 128"):
        yield [f"{name} tokens", f"{times[name][_REWRITTEN] / times[name][_STOCK]:.2f}"]


def blocks() -> Table:
    yield ["step, tokens", "alone, us", "stock, us", "layers", "rewritten"]
    for size in ("70B", "8B"):
        for name, us in steps(f"llama3-{size.lower()}").items():
            ours = [f"{us[variant] / us[_STOCK]:.2f}" for variant in ("jax_overlap", _REWRITTEN)]
            yield [f"{size}: {name}", f"{us['alone']:,.0f}", f"{us[_STOCK]:,.0f}", *ours]


def training() -> Table:
    recipes = {f'`"{name}"`': f"jax_overlap, FP8 by {name}" for name in ("tensor", "row", "block")}
    columns = {"stock": _STOCK, "rewritten": _REWRITTEN} | recipes
    yield ["model", *columns]
    models: dict[str, dict[str, float]] = {}
    for file in ("llama3-70b-fp8", "other-models"):
        for row in load(file, step="training"):
            models.setdefault(row["model"], {})[row["variant"]] = row["block_us"]
    for name, us in models.items():
        yield [f"`{name}`", *(f"{us[variant] / us['alone']:.2f}" for variant in columns.values())]


def other_serving() -> Table:
    yield ["model", "tokens", "stock", "layers", "rewritten"]
    times: dict[tuple[str, int], dict[str, float]] = {}
    for row in load("other-serving"):
        times.setdefault((row["model"], row["batch"]), {})[row["variant"]] = row["block_us"]
    variants = _STOCK, "jax_overlap", _REWRITTEN
    ratios = {key: [us[v] / us["alone"] for v in variants] for key, us in times.items()}
    for (model, tokens), row_ratios in ratios.items():
        yield [f"`{model}`", f"{tokens:,}", *(f"{ratio:.2f}" for ratio in row_ratios)]
    yield ["All", "", *(summary(list(column)) for column in zip(*ratios.values(), strict=True))]


def expert_layer() -> Table:
    yield ["step, tokens", "our layer, us", "over dense", "`xla` engine, us"]
    files = {"Qwen3": "qwen3-235b", "DeepSeek": "deepseek-v3", "Mixtral": "mixtral-8x7b"}
    models = {model: steps(file) for model, file in files.items()}
    drawn = dict.fromkeys(row["model"] for row in load("other-experts"))
    models |= {f"`{model}`": steps("other-experts", model=model) for model in drawn}
    for model, times in models.items():
        for name, us in times.items():
            ours, dense = us["jax_overlap"], us["its matmuls, dense"]
            yield [f"{model}: {name}", f"{ours:,.0f}", f"{ours / dense:.2f}", f"{us[_STOCK]:,.0f}"]


def rewritten_programs() -> Table:
    yield ["program", "calls", "time", "memory", "error"]
    groups: dict[str, list[tuple[float, ...]]] = {}
    for row in load("do-no-harm"):
        stock, ours = median(row["alone_us"]) + row["stock_exposed_us"], median(row["ours_us"])
        error = (row["explained_gain_us"] - stock + ours) / stock
        name = "drawn" if row["name"][0].isdigit() else row["name"]
        figures = row["calls"], ours / stock, row["memory_ratio"], error
        groups.setdefault(name if row["calls"] else "left alone", []).append(figures)
    for name, group in groups.items():
        columns = zip(zip(*group, strict=True), ("d", ".2f", ".2f", "+.1%"), strict=True)
        label = f"{len(group)} {name}" if len(group) > 1 else f"`{name}`"
        yield [label, *(span(list(values), form) for values, form in columns)]


def paced() -> Table:
    yield ["class", "built-in", "us over `dot` + `link`", "drawn"]
    for name in _CLASSES:
        extra = [
            r["measured_us"] - r["dot_us"] - r["link_us"] for r in load("paced", category=name)
        ]
        tuned, drawn = (over("floor", file, category=name) for file in ("paced", "drawn"))
        yield [f"`{name}`", tuned, f"{mean(extra):+.0f} ({max(extra):+.0f})", drawn]


def links() -> Table:
    yield ["engine, class", "`card`, over `dot`", "`pcie`, over the floor"]
    for file, names in (("links", (*_CLASSES, "ratio")), ("pipelined", ("compute", "ratio"))):
        for name in names:
            card = over("dot", file, link="card", category=name)
            pcie = over("floor", file, link="pcie", category=name)
            yield [f"{load(file)[0]['engine']}, `{name}`", card, pcie]


def host() -> Table:
    yield ["shape", "over `dot`", "link hidden"]
    for row in load("host"):
        yield [f"`{row['name']}`", f"{row['over_dot']:.2f}", f"{row['hidden']:.0%}"]


def forms() -> Table:
    yield ["comparison", "time"]
    pairs = {
        "Hidden split, over token split": (
            load("hidden", variant="hidden"),
            load("hidden", variant="forward"),
        ),
        "Default build, over CUDA 13.0": (
            load("links", link="card", category="compute"),
            load("cuda13"),
        ),
    }
    for name, (rows, others) in pairs.items():
        us = {row["name"]: row["measured_us"] for row in others}
        yield [name, summary([row["measured_us"] / us[row["name"]] for row in rows], 3)]


def fp8() -> Table:
    yield ["scales", "card, link", "over `dot`"]
    for scales, link in (("tensor", "paced"), ("block", "paced"), ("row", "card")):
        card = load(f"fp8-{scales}")[0]["card"].split()[1]
        yield [scales, f"{card}, `{link}`", over("dot", f"fp8-{scales}", link=link)]


def experts() -> Table:
    variants = ["forward", "backward", "dw"]
    yield ["op", *variants]
    for op in ("all_gather_ragged_dot", "ragged_dot_reduce_scatter"):
        yield [f"`{op}`", *(over("dot", "experts", category=op, variant=v) for v in variants)]


def ragged_dots() -> Table:
    forms = ["forward", "dx", "dw"]
    yield [*forms, "`torch._grouped_mm`, forward"]
    ours = [summary([r["ours"] / r["dense"] for r in load("ragged-dot", form=f)]) for f in forms]
    yield [*ours, summary([row["grouped"] / row["dense"] for row in load("grouped-mm")])]


TABLES: dict[str, Callable[[], Table]] = {
    table.__name__: table
    for table in (
        *(headline, blocks, training, other_serving, expert_layer, rewritten_programs),
        *(paced, links, host, forms, fp8, experts, ragged_dots),
    )
}


def markdown(table: Table) -> str:
    header, *rows = table
    top, *lines = (f"| {' | '.join(cells)} |\n" for cells in (header, *rows))
    return "".join([top, "|---|" + "--:|" * (len(header) - 1) + "\n", *lines])


def filled(page: str) -> str:
    return MARKED.sub(lambda at: f"{at[1]}\n{markdown(TABLES[at[2]]())}\n{at[3]}", page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(filled(path.read_text(encoding="utf-8")), encoding="utf-8")

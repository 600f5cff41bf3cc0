"""Draws matmuls of real models at random, to test the planner on shapes it was not tuned on.

    python benchmarks/draw_shapes.py SEED > shapes.csv
    jax-overlap bench --shapes shapes.csv

After a change to the planner, draw with a new seed. A shape has the first class whose rule it
meets. The built-in shapes obey the rules too, but for the synthetic class `ratio`. The share is the
link's time at 340 GB/s over the matmul's at 800 TFLOP/s.

    latency   at most 128 rows, or under 1 GFLOP; those drawn are all-reduces, named decode-*
    serving   at most 512 rows
    compute   0.1 to 3 TFLOP, and a share of at most 0.6
    balanced  0.1 to 3 TFLOP, a share of 0.75 to 1.75, and at most 100 MiB received
    link      0.1 to 3 TFLOP, a share of 1.1 to 2.5, and over 100 MiB received
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import random
from collections.abc import Iterator, Sequence

from jax_overlap._measure.arguments import at_least
from jax_overlap._measure.mirror import PACED_GB_S
from jax_overlap._measure.shapes import Shape

# Hidden size, MLP size, query heads, key-value heads and head size. All have gated MLPs.
_MODELS = {
    "llama2-7b": (4096, 11008, 32, 32, 128),
    "llama2-13b": (5120, 13824, 40, 40, 128),
    "llama3-405b": (16384, 53248, 128, 8, 128),
    "mistral-nemo": (5120, 14336, 32, 8, 128),
    "qwen2.5-7b": (3584, 18944, 28, 4, 128),
    "qwen2.5-32b": (5120, 27648, 40, 8, 128),
    "qwen2.5-72b": (8192, 29568, 64, 8, 128),
    "gemma2-9b": (3584, 14336, 16, 8, 256),
    "gemma2-27b": (4608, 36864, 32, 16, 128),
    "yi-34b": (7168, 20480, 56, 8, 128),
}
_RANKS = (2, 4, 8)
_DECODE_TOKENS = (1, 4, 8, 16, 32, 48, 64, 96, 128)
_TOKENS = (256, 320, 384, 512, 1024, 2048, 4096, 6000, 8192, 10000, 16384)
_CLASSES = ("compute", "link", "balanced", "serving", "latency")


def classify(shape: Shape) -> str:
    """By the rules above, or nothing."""
    if shape.m <= 128 or shape.flops < 1e9:
        return "latency"
    if shape.m <= 512:
        return "serving"
    if not 0.1e12 <= shape.flops <= 3e12:
        return ""
    share = shape.link_bytes / (PACED_GB_S * 1e9) / (shape.flops / 800e12)
    if share <= 0.6:
        return "compute"
    if shape.link_bytes <= 100 << 20:
        return "balanced" if 0.75 <= share <= 1.75 else ""
    return "link" if 1.1 <= share <= 2.5 else ""


def candidates() -> Iterator[Shape]:
    cases = itertools.product(_MODELS.items(), _RANKS, _DECODE_TOKENS + _TOKENS)
    for (model, sizes), ranks, tokens in cases:
        hidden, mlp, heads, kv_heads, head = sizes
        if kv_heads % ranks:
            continue
        decodes = tokens in _DECODE_TOKENS
        layers = {
            "qkv": ("all_gather", (heads + 2 * kv_heads) * head // ranks, hidden),
            "out": ("reduce_scatter", hidden, heads * head // ranks),
            "up": ("all_gather", 2 * mlp // ranks, hidden),
            "down": ("reduce_scatter", hidden, mlp // ranks),
            "out-whole": ("all_reduce", hidden, heads * head // ranks),
            "down-whole": ("all_reduce", hidden, mlp // ranks),
        }
        for layer, (collective, n, k) in layers.items():
            name = "decode-" * decodes + f"{model}-{layer}-tp{ranks}-{tokens}"
            shape = Shape(name, collective, ranks, tokens, n, k)
            if classify(shape) != "latency" or (decodes and collective == "all_reduce"):
                yield dataclasses.replace(shape, category=classify(shape))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("seed", type=int)
    parser.add_argument(
        "--count",
        type=at_least(int, 1),
        default=3,
        metavar="N",
        help="shapes of each class, or as many as there are (default: %(default)s)",
    )
    args = parser.parse_args(argv)
    shapes, chance = list(candidates()), random.Random(args.seed)
    print("name,collective,ranks,m,n,k,class")
    for category in _CLASSES:
        pool = [shape for shape in shapes if shape.category == category]
        for s in chance.sample(pool, min(args.count, len(pool))):
            print(f"{s.name},{s.collective},{s.ranks},{s.m},{s.n},{s.k},{category}")


if __name__ == "__main__":
    main()

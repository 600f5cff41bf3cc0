"""Draws matmuls of real models at random, to test the planner on shapes it was not tuned on.

    python benchmarks/draw_shapes.py SEED > shapes.csv
    jax-overlap bench --shapes shapes.csv

After a change to the planner, draw with a new seed.
"""

from __future__ import annotations

import argparse
import itertools
import random
from collections.abc import Iterator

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
_TOKENS = (2048, 4096, 6000, 8192, 10000, 16384)
_LEAST_FLOPS, _MOST_FLOPS = 100e9, 3e12


def candidates() -> Iterator[Shape]:
    for (model, sizes), ranks, tokens in itertools.product(_MODELS.items(), _RANKS, _TOKENS):
        hidden, mlp, heads, kv_heads, head = sizes
        if kv_heads % ranks:
            continue
        layers = {
            "qkv": ("all_gather", (heads + 2 * kv_heads) * head // ranks, hidden),
            "out": ("reduce_scatter", hidden, heads * head // ranks),
            "up": ("all_gather", 2 * mlp // ranks, hidden),
            "down": ("reduce_scatter", hidden, mlp // ranks),
        }
        for layer, (collective, n, k) in layers.items():
            shape = Shape(f"{model}-{layer}-tp{ranks}-{tokens}", collective, ranks, tokens, n, k)
            if _LEAST_FLOPS <= shape.flops <= _MOST_FLOPS:
                yield shape


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("seed", type=int)
    print("name,collective,ranks,m,n,k,class")
    for s in random.Random(parser.parse_args().seed).sample(list(candidates()), 10):
        print(f"{s.name},{s.collective},{s.ranks},{s.m},{s.n},{s.k},drawn")


if __name__ == "__main__":
    main()

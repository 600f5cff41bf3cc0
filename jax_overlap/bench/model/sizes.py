"""The known models, and the work that a block of one is given."""

from __future__ import annotations

import dataclasses

from jax_overlap._measure.text import UsageError


@dataclasses.dataclass(frozen=True)
class Model:
    name: str
    hidden: int
    heads: int
    mlp: int
    kv_heads: int = 8
    head_size: int = 128


@dataclasses.dataclass(frozen=True)
class Workload:
    batch: int = 8
    sequence: int = 1024
    """Of training, and of the cache that decoding reads."""
    decode_batch: int = 16
    decode_blocks: int = 8
    """One block alone would keep its weights in L2, and take less time than its dispatch."""


TINY = Model("tiny", hidden=128, heads=16, mlp=256, head_size=8)
MODELS = {
    model.name: model
    for model in (
        Model("llama3-8b", hidden=4096, heads=32, mlp=14336),
        Model("llama3-70b", hidden=8192, heads=64, mlp=28672),
        Model("llama3-405b", hidden=16384, heads=128, mlp=53248),
        Model("mistral-large-2", hidden=12288, heads=96, mlp=28672),
        TINY,
    )
}


def find_model(name: str) -> Model:
    if name not in MODELS:
        raise UsageError(f"--model is {name!r}; choose from {', '.join(MODELS)}")
    return MODELS[name]


def default_workload(model: Model, shared: bool) -> Workload:
    """Ranks that share a card exchange through sockets, and so get less to exchange."""
    if model == TINY:
        return Workload(batch=2, sequence=16, decode_batch=4, decode_blocks=2)
    return Workload(batch=1, decode_blocks=2) if shared else Workload()


def require_divisible(model: Model, work: Workload, ranks: int) -> None:
    if ranks == 1:
        raise UsageError(
            "--model compares ways to exchange between GPUs, and there is one device; to check "
            f"the numbers on it, run `jax-overlap launch -n 2 -m jax_overlap bench --model "
            f"{model.name}`"
        )
    if model.kv_heads % ranks:
        raise UsageError(
            f"{ranks} devices cannot share the {model.kv_heads} key-value heads of {model.name}; "
            "choose 2, 4 or 8 with CUDA_VISIBLE_DEVICES or `jax-overlap launch -n`"
        )
    if work.batch * work.sequence % ranks:
        raise UsageError(
            f"{ranks} devices cannot share {work.batch} x {work.sequence} tokens; pass a "
            f"--sequence that is a multiple of {ranks}"
        )

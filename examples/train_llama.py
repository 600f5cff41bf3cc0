"""Trains a small byte-level Llama with our layers and with Flax's, and plots both losses.

jax-overlap launch -n 4 examples/train_llama.py --tensor 2
"""

from __future__ import annotations

import argparse
import dataclasses
import io
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, BinaryIO

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import NamedSharding
from llama import Config, Llama, token_spec
from tqdm import trange

import jax_overlap


def read_text(path: Path | None) -> np.ndarray:
    """The bytes of a file, mapped, or of the language reference that comes with Python."""
    if path is None:
        return np.frombuffer("\n".join(topics.values()).encode(), np.uint8)
    return np.memmap(path, np.uint8, "r") if path.stat().st_size else np.empty(0, np.uint8)


def make_step(optimizer: optax.GradientTransformation) -> Callable[..., Any]:
    def loss(model: Llama, tokens: jax.Array, targets: jax.Array) -> jax.Array:
        logits, _ = model(tokens)
        labels = jax.nn.one_hot(targets, logits.shape[-1])
        return -(jax.nn.log_softmax(logits) * labels).sum(-1).mean()

    @jax.jit(donate_argnums=(0, 1))
    def step(model: Llama, state: Any, tokens: jax.Array, targets: jax.Array) -> Any:
        value, gradients = jax.value_and_grad(loss)(model, tokens, targets)
        updates, state = optimizer.update(gradients, state, model)
        return optax.apply_updates(model, updates), state, value

    return step


def train(
    config: Config, text: np.ndarray, *, steps: int, batch: int, sequence: int, learning_rate: float
) -> np.ndarray:
    """Trains on the current mesh and returns each step's loss. Every run sees the same batches."""
    optimizer = optax.adamw(optax.cosine_onecycle_schedule(max(steps, 10), learning_rate, 0.1))
    model = jax.jit(lambda: Llama(config, nnx.Rngs(0)))()
    state = optimizer.init(model)
    step = make_step(optimizer)
    sharding = NamedSharding(jax.sharding.get_mesh(), token_spec((batch, sequence)))
    random = np.random.default_rng(0)
    losses = []
    name = "flax.nnx" if config.stock else "jax_overlap.nnx"
    with trange(steps, desc=name, disable=jax.process_index() > 0) as progress:
        for _ in progress:
            starts = random.integers(len(text) - sequence, size=(batch, 1))
            window = text[starts + np.arange(sequence + 1)].astype(np.int32)
            tokens, targets = (
                jax.make_array_from_callback(part.shape, sharding, part.__getitem__)
                for part in (window[:, :-1], window[:, 1:])
            )
            model, state, loss = step(model, state, tokens, targets)
            losses.append(float(loss))
            progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return np.array(losses)


def plot(
    losses: Mapping[str, np.ndarray], title: str, path: Path | BinaryIO, kind: str | None = None
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    steps = np.arange(1, len(losses["ours"]) + 1)
    top.plot(steps, losses["stock"], color="0.7", linewidth=3.5, label="flax.nnx.Linear")
    top.plot(steps, losses["ours"], color="tab:blue", linewidth=1, label="jax_overlap.nnx.Linear")
    top.set(title=title, ylabel="training loss (nats per byte)")
    top.legend(frameon=False)
    bottom.plot(steps, 100 * (losses["ours"] / losses["stock"] - 1), linewidth=1)
    bottom.axhline(0, color="0.7", linewidth=0.5)
    bottom.set(xlabel="step", ylabel="difference (%)")
    figure.savefig(path, format=kind, dpi=120)


def rehearse_plot(path: Path) -> None:
    """Raises what `plot` would raise after the training, and leaves `path` as it is."""
    if path.exists():
        os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
    else:
        tempfile.TemporaryFile(dir=path.parent).close()
    plot(dict.fromkeys(("ours", "stock"), np.ones(2)), "", io.BytesIO(), path.suffix[1:] or None)


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"needs a positive number, not {value}")
    return value


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--text", type=Path, help="file to train on (default: Python's language reference)")
    add("--tensor", type=positive, help="tensor-parallel ranks (default: 2, or 1 on one device)")
    add("--steps", type=positive, default=200, help="default: %(default)s")
    add("--batch", type=positive, default=16, help="sequences a step (default: %(default)s)")
    add("--sequence", type=positive, default=64, help="bytes a sequence (default: %(default)s)")
    add("--layers", type=positive, default=2, help="default: %(default)s")
    add("--learning-rate", type=float, default=2e-3, help="peak (default: %(default)s)")
    add("--dtype", choices=("bfloat16", "float32"), default="bfloat16", help="of the computation")
    add("--engine", default="auto", help="auto, or an engine to insist on, such as fused")
    add("--quantize", choices=("tensor", "row", "block"), help="our layers multiply in FP8")
    add("--remat", action="store_true", help="recompute all but the collective matmuls")
    add("--plot", type=Path, default=Path("loss.png"), help="default: %(default)s")
    args = parser.parse_args()
    if args.text and not args.text.is_file():
        parser.error(f"--text {args.text} is not a file; save the text in one, or leave it out")
    try:
        text = read_text(args.text)
    except OSError as error:
        parser.error(
            f"--text {args.text} cannot be mapped ({error.strerror}); it must be readable, and "
            "fit under `ulimit -v`"
        )
    if len(text) <= args.sequence:
        parser.error(f"--text holds {len(text)} bytes; it needs more than --sequence")
    if not args.plot.parent.is_dir():
        parser.error(f"--plot {args.plot} is in a folder that does not exist; create it first")
    try:
        rehearse_plot(args.plot)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        parser.error(f"--plot {args.plot} cannot be written: {error}; name a file such as loss.png")

    jax_overlap.distributed_init()
    devices = jax.device_count()
    ranks = args.tensor or min(2, devices)
    if devices % ranks or Config.kv_heads % ranks:
        parser.error(
            f"--tensor {ranks} must divide the {devices} devices and the model's "
            f"{Config.kv_heads} key-value heads; start more with `jax-overlap launch -n N`"
        )
    mesh = jax.make_mesh((devices // ranks, ranks), ("data", "tensor"))
    config = Config(
        layers=args.layers,
        dtype=args.dtype,
        engine=args.engine,
        remat=args.remat,
        quantize=args.quantize,
    )
    with jax.set_mesh(mesh), jax_overlap.initialize(mesh, "tensor"):
        losses = {
            name: train(
                dataclasses.replace(config, stock=name == "stock"),
                text,
                steps=args.steps,
                batch=args.batch,
                sequence=args.sequence,
                learning_rate=args.learning_rate,
            )
            for name in ("ours", "stock")
        }
    if jax.process_index() == 0:
        ours, stock = losses["ours"], losses["stock"]
        title = f"{devices // ranks} x {ranks} mesh (data x tensor), {args.dtype}"
        title += f", ours in FP8 by {args.quantize}" * bool(args.quantize)
        print(f"loss {ours[0]:.4f} -> {ours[-1]:.4f} (stock {stock[0]:.4f} -> {stock[-1]:.4f})")
        print(f"largest difference {np.abs(ours / stock - 1).max():.3%}; plot in {args.plot}")
        plot(losses, f"{title}, {jax.devices()[0].device_kind}", args.plot)


if __name__ == "__main__":
    main()

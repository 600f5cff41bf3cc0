"""Greedy tensor-parallel decoding from a Hugging Face Llama checkpoint, with a KV cache.

    jax-overlap launch -n 3 examples/generate.py "Why is the sky blue?"

The number of ranks must divide the model's key-value heads. The prompt runs on all-gather and
reduce-scatter matmuls. For each later token, the same layers switch to all-reduce by themselves.
From JAX 0.11 on, `rewrite=True` gives each all-reduce the residual, the norm and the next matmul.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_llama import check_files, find_checkpoint, load_model
from llama import Cache, Llama
from safetensors import SafetensorError
from tqdm import tqdm

import jax_overlap

ROWS_PER_RANK = 16
"""Prompts are padded to a multiple of this many tokens a rank, so that few lengths compile."""


@jax.jit(donate_argnames="cache")
def forward(
    model: Llama, tokens: jax.Array, start: int, last: int, cache: Cache
) -> tuple[jax.Array, Any]:
    """Feeds `tokens` [1, n] from position `start`, and returns the logits that follow `last`."""
    exact = jnp.dtype(model.config.dtype) == jnp.float32  # A GPU would round float32 to TF32.
    with jax.default_matmul_precision("highest") if exact else contextlib.nullcontext():
        logits, updated = model(tokens, start, cache)
    # The rows are sharded. Summing under a mask exchanges one of them, where indexing needs all.
    chosen = jnp.arange(tokens.shape[1])[None, :, None] == last
    return jnp.where(chosen, logits, 0).sum((0, 1)), updated


def decode(model: Llama, prompt: Sequence[int], count: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yields `count` greedy tokens, each with the logits that chose it."""
    multiple = ROWS_PER_RANK * jax.sharding.get_abstract_mesh().shape["tensor"]
    # The padding lands in the cache too, but each entry is overwritten before it becomes visible.
    tokens = np.pad(np.array([prompt], np.int32), ((0, 0), (0, -len(prompt) % multiple)))
    cache = model.empty_cache(1, multiple * math.ceil((tokens.shape[1] + count) / multiple))
    start, last = 0, len(prompt) - 1
    for _ in range(count):
        result, cache = forward(model, tokens, start, last, cache)
        logits = np.asarray(result)
        if not np.isfinite(logits).all():
            raise FloatingPointError("the logits overflowed; pass --dtype bfloat16 or float32")
        token = int(logits.argmax())
        yield token, logits
        tokens, start, last = np.array([[token]], np.int32), start + last + 1, 0


def encode(tokenizer: Any, prompt: str, chat: bool) -> list[int]:
    if chat and tokenizer.chat_template:
        message = [{"role": "user", "content": prompt}]
        return list(tokenizer.apply_chat_template(message, add_generation_prompt=True)["input_ids"])
    return list(tokenizer.encode(prompt))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("prompts", nargs="*", default=["Why is the sky blue?"], help="each is answered in turn")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--tokens", type=int, default=64, help="most tokens to generate (default: %(default)s)")
    add("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    add("--engine", default="auto", help="auto, or an engine to insist on, such as fused")
    add("--transport", choices=("auto", "peer", "host"), default="auto", help="of initialize")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add("--no-stop", action="store_true", help="go on past the end-of-text token")
    add("--json", action="store_true", help="print one JSON object a prompt, with the token ids")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error(f"--tokens needs a positive number, not {args.tokens}")

    @contextlib.contextmanager
    def loading() -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:
            parser.exit(1, f"cannot load --model {args.model}: {error}\n")

    with loading():
        check_files(Path(args.model))

    from transformers import AutoTokenizer

    jax_overlap.distributed_init()
    leader = jax.process_index() == 0
    mesh = jax.make_mesh((1, jax.device_count()), ("data", "tensor"))
    rewrite = jax.__version_info__ >= (0, 11)
    with (
        jax.set_mesh(mesh),
        jax_overlap.initialize(mesh, "tensor", transport=args.transport, rewrite=rewrite),
    ):
        with loading():
            folder: Path = find_checkpoint(args.model)
            model, stop_tokens = load_model(folder, args.dtype, args.engine)
            tokenizer = AutoTokenizer.from_pretrained(folder)
        for prompt in args.prompts:
            if not (ids := encode(tokenizer, prompt, chat=not args.raw)):
                parser.exit(1, f"the prompt {prompt!r} holds no tokens; write a longer one\n")
            tokens = []
            # If tqdm drove `decode`, the leader would trace it under a call stack of its own.
            with tqdm(total=args.tokens, unit="token", disable=not leader) as progress:
                for token, _ in decode(model, ids, args.tokens):
                    tokens.append(token)
                    progress.update()
                    if token in stop_tokens and not args.no_stop:
                        break
            text = tokenizer.decode(tokens, skip_special_tokens=True)
            if leader and args.json:
                print(json.dumps({"prompt": ids, "tokens": tokens, "text": text}), flush=True)
            elif leader:
                print(f"> {prompt}\n{text}\n", flush=True)


if __name__ == "__main__":
    main()

"""Loads a Hugging Face Llama checkpoint into the model of `llama.py`, on the current mesh."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from llama import Config, Llama
from safetensors import safe_open
from tqdm import tqdm

TENSORS = {
    "embedding": "model.embed_tokens.weight",
    "head": "lm_head.weight",
    "norm.scale": "model.norm.weight",
    "blocks.attention_norm.scale": "model.layers.{}.input_layernorm.weight",
    "blocks.mlp_norm.scale": "model.layers.{}.post_attention_layernorm.weight",
    **{f"blocks.{n}.kernel": f"model.layers.{{}}.self_attn.{n}_proj.weight" for n in "qkvo"},
    **{
        f"blocks.{n}.kernel": f"model.layers.{{}}.mlp.{n}_proj.weight"
        for n in ("gate", "up", "down")
    },
}

LARGEST_TEXT_MIB = 256
READ_WHOLE = ("config.json", "tokenizer*", "*tokens*.json", "vocab.json", "merges.txt", "*.jinja")


def check_files(folder: Path) -> None:
    """Refuses files that the libraries would read without end. The weights are mapped."""
    for pattern in (*READ_WHOLE, "*.safetensors"):
        for path in folder.glob(pattern):
            if not (path.is_file() or path.is_dir()):
                raise ValueError(f"{path} is not a file; fetch the checkpoint again")
            if pattern in READ_WHOLE and path.stat().st_size > LARGEST_TEXT_MIB << 20:
                raise ValueError(
                    f"{path} is larger than {LARGEST_TEXT_MIB} MiB; fetch the checkpoint again"
                )


def find_checkpoint(name: str) -> Path:
    """The folder `name`, or else a download of the hub's model of that name."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    patterns = ["model*.safetensors", "*.json", "*.jinja", "merges.txt", "tokenizer.model"]
    return Path(snapshot_download(name, allow_patterns=patterns))


def convert_config(source: Any, dtype: str, engine: str) -> Config:
    if source.model_type != "llama":
        raise ValueError(f"its model_type is {source.model_type!r}; choose a Llama checkpoint")
    rope = source.rope_parameters
    for setting, found, served in (
        ("hidden_act", source.hidden_act, ["silu"]),
        ("attention_bias", source.attention_bias, [False]),
        ("mlp_bias", source.mlp_bias, [False]),
        ("rope_type", rope["rope_type"], ["default", "llama3"]),
        ("quantization_config", getattr(source, "quantization_config", None), [None]),
    ):
        if found not in served:
            raise ValueError(
                f"its {setting} is {found!r}; choose a checkpoint with one of {served}"
            )
    scaling = None
    if rope["rope_type"] == "llama3":
        context = rope["original_max_position_embeddings"]
        scaling = rope["factor"], rope["low_freq_factor"], rope["high_freq_factor"], context
    return Config(
        vocabulary=source.vocab_size,
        hidden=source.hidden_size,
        layers=source.num_hidden_layers,
        heads=source.num_attention_heads,
        kv_heads=source.num_key_value_heads,
        head_size=source.head_dim,
        mlp=source.intermediate_size,
        norm_epsilon=source.rms_norm_eps,
        rope_theta=rope["rope_theta"],
        rope_scaling=scaling,
        tied_embedding=source.tie_word_embeddings,
        dtype=dtype,
        param_dtype=dtype,
        engine=engine,
    )


def load_model(folder: Path, dtype: str, engine: str = "auto") -> tuple[Llama, set[int]]:
    """The model, with each rank holding its own shards, and the tokens that end a text."""
    from transformers import AutoConfig

    source = AutoConfig.from_pretrained(folder)
    config = convert_config(source, dtype, engine)
    shapes = jax.eval_shape(lambda: Llama(config, nnx.Rngs(0)))
    leaves, structure = jax.tree.flatten_with_path(shapes)

    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(safe_open(p, "numpy")) for p in folder.glob("*.safetensors")]
        file_of = {name: file for file in files for name in file.keys()}  # noqa: SIM118

        def read(name: str) -> np.ndarray:
            if name not in file_of:
                raise ValueError(f"no .safetensors file in {folder} holds {name}; fetch them all")
            return np.asarray(file_of[name].get_tensor(name))

        def load(path: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
            name = TENSORS[jax.tree_util.keystr(path[:-1], simple=True, separator=".")]
            if "{}" in name:  # PyTorch stores a kernel as [outputs, inputs].
                value = np.stack([read(name.format(i)).T for i in range(config.layers)])
            else:
                value = read(name)
            sharding = NamedSharding(jax.sharding.get_mesh(), like.sharding.spec)
            return jax.make_array_from_callback(
                like.shape, sharding, lambda index: value[index].astype(like.dtype)
            )

        progress = tqdm(leaves, desc="loading", disable=jax.process_index() > 0)
        model = jax.tree.unflatten(structure, [load(*leaf) for leaf in progress])
    stop = source.eos_token_id
    return model, set(stop) if isinstance(stop, list) else {stop} - {None}

"""What the tests of the examples share. Importing it makes the examples importable."""

import contextlib
import dataclasses
import io
import json
import re
import sys
from pathlib import Path
from unittest import mock

import numpy as np

from jax_overlap._base import state
from launching import launch
from op_support import XLA_FLAGS

EXAMPLES = Path(__file__).parents[2] / "examples"
_WORKERS = Path(__file__).parents[1] / "examples"
sys.path.insert(0, str(EXAMPLES))

PROMPTS = (
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "Name three rivers in Europe and the seas that they flow into.",
)


def run_main(example, *arguments):
    """Runs an example in this process, as from the command line, and returns what it printed."""
    printed = io.StringIO()
    argv = [example.__file__, *map(str, arguments)]
    with mock.patch.object(sys, "argv", argv), contextlib.redirect_stdout(printed):
        example.main()
    return printed.getvalue()


def groups_that_serve():
    """On CPU devices, open groups refuse no engine, so calls take the primitive's lax lowering."""
    find = state.find

    def find_serving(mesh_shape, axes):
        info = find(mesh_shape, axes)
        return info and dataclasses.replace(info, refusals=(), workspace_bytes=1 << 28)

    return mock.patch.object(state, "find", find_serving)


def launch_worker(name, processes, *arguments, **options):
    environment = {"XLA_FLAGS": XLA_FLAGS, "OMP_NUM_THREADS": 2, "TQDM_DISABLE": 1}
    return launch(_WORKERS / name, processes, *arguments, env=environment, **options)


def check_losses(ours, stock):
    """The loss falls, and at every step it is within 1% of the stock layers'."""
    ours, stock = np.array(ours), np.array(stock)
    difference = np.abs(ours / stock - 1)
    print(f"loss {ours[0]:.4f} -> {ours[-1]:.4f}, at most {difference.max():.3%} from stock")
    assert ours[-5:].mean() < 0.7 * ours[0], ours
    assert difference.max() < 0.01, f"step {difference.argmax()}:\n{ours}\n{stock}"


def check_multihost(printed, processes, engine):
    assert f"{processes} processes, mesh {{'data': 2, 'tensor': 2}}" in printed, printed
    assert set(re.findall(r"over 'tensor' \(size 2\).*?: (\w+) \(", printed)) == {engine}, printed
    error = float(re.search(r"gradient error.*: ([\d.]+)%", printed)[1])
    first, last = map(float, re.search(r"loss ([\d.]+) -> ([\d.]+)", printed).groups())
    assert 0 < error < 2 and last < first / 2, printed


def write_random_checkpoint(folder, **changes):
    """A two-layer Llama whose heads divide by 3, with a tokenizer of one token a character."""
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, decoders, models

    hidden, kv, mlp, vocabulary = 96, 48, 264, 128
    config = {
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config | changes))

    block = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        **{f"self_attn.{n}_proj": (kv if n in "kv" else hidden, hidden) for n in "qkvo"},
        **{f"mlp.{n}_proj": (mlp, hidden) for n in ("gate", "up")},
        "mlp.down_proj": (hidden, mlp),
    }
    shapes = {f"model.layers.{i}.{name}": shape for i in (0, 1) for name, shape in block.items()}
    shapes |= dict.fromkeys(("model.embed_tokens", "lm_head"), (vocabulary, hidden))
    shapes["model.norm"] = (hidden,)
    rng = np.random.default_rng(0)
    tensors = {
        f"{name}.weight": np.float32((len(s) == 1) + rng.normal(size=s) / s[-1] ** 0.5)
        for name, s in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})

    tokenizer = Tokenizer(models.BPE({chr(i): i for i in range(vocabulary)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder


def check_same_tokens(run):
    """In float32, each prompt gave the 32 greedy tokens that transformers gives."""
    answers = run.results("float32")[0]
    assert len(answers) == len(PROMPTS), run.output
    for answer in answers:
        print(f"{answer['text']!r}: logit error {answer['error']:.2g}")
        assert len(answer["tokens"]) == 32 and answer["tokens"] == answer["expected"], answer
        assert len(set(answer["tokens"])) > 8, f"the answer is too dull to prove much: {answer}"


def check_half_precision(run, dtype):
    """Decoding ran on the fused engine, within 1.5 times the error of transformers' own."""
    assert run.results(dtype)[0], run.output
    (answer,) = run.results(dtype)[0]
    print(f"{dtype}: logit error {answer['error']:.3g}, against {answer['their_error']:.3g}")
    assert answer["prefill"] == [["all_gather", "fused"], ["reduce_scatter", "fused"]] * 2, answer
    assert answer["decode"] == [[None, "xla"], ["all_reduce", "fused"]] * 2, answer
    assert answer["error"] <= 1.5 * answer["their_error"], answer

"""The examples on CPU devices. test_reference.py compares generate.py with transformers."""

import dataclasses
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_overlap
from example_support import (
    EXAMPLES,
    check_losses,
    check_multihost,
    groups_that_serve,
    run_main,
    write_random_checkpoint,
)
from launching import launch
from op_support import count_calls, cuda_text, make_mesh, put, xla_collectives

# isort: split
import generate
import multihost
import quickstart
import train_llama
import train_moe
from huggingface_llama import load_model
from llama import Block, Config, Llama, token_spec

QUICK = {"JAX_DISABLE_MOST_OPTIMIZATIONS": 1}


@pytest.fixture
def group():
    mesh = make_mesh(data=2, tensor=2)
    with jax.set_mesh(mesh), jax_overlap.initialize(mesh, "tensor") as group, groups_that_serve():
        yield group


@pytest.mark.parametrize("example", [quickstart, train_llama, train_moe, multihost, generate])
def test_help(example, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["example", "--help"])
    with pytest.raises(SystemExit, match="0"):
        example.main()
    assert "jax-overlap launch -n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("example", "arguments", "message"),
    [
        (train_llama, ["--text", "absent.txt"], "--text absent.txt is not a file"),
        (train_llama, ["--text", "/dev/zero"], "--text /dev/zero is not a file"),
        (train_llama, ["--plot", "absent/loss.png"], "folder that does not exist"),
        (train_llama, ["--text", __file__, "--sequence", 1 << 20], "needs more than --sequence"),
        (train_llama, ["--tensor", 3], "--tensor 3 must divide the 8 devices"),
        (multihost, ["--tensor", 3], "--tensor 3 must divide the 8 devices"),
        (generate, ["--tokens", 0], "--tokens needs a positive number"),
    ],
)
def test_bad_arguments(example, arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_main(example, *arguments)
    assert message in capsys.readouterr().err


@pytest.mark.usefixtures("group")
@pytest.mark.parametrize("remat", [False, True])
def test_a_block_makes_four_calls_forward_and_four_backward(remat):
    block = jax.eval_shape(lambda: Block(Config(), nnx.Rngs(0)))
    x = put(jax.sharding.get_mesh(), np.ones((2, 8, Config.hidden)), token_spec((2, 8)))

    def forward(block, x):
        return block(x, jnp.arange(8))[0]

    def both(block, x):
        fn = jax.checkpoint(forward, policy=jax_overlap.checkpoint_policy) if remat else forward
        y, pullback = jax.vjp(fn, block, x)
        return y, pullback(y)

    texts = [cuda_text(fn, block, x) for fn in (forward, both)]
    assert [count_calls(text) for text in texts] == [4, 8]
    assert xla_collectives(texts[0]) == []
    # The seven kernels' gradients are summed over the data axis.
    assert xla_collectives(texts[1]) == ["all_reduce"] * 7


@pytest.mark.usefixtures("group")
def test_training_stays_within_1_percent_of_the_stock_layers():
    config, text = Config(engine="fused", remat=True), train_llama.read_text(None)
    ours, stock = (
        train_llama.train(c, text, steps=30, batch=4, sequence=32, learning_rate=2e-3)
        for c in (config, dataclasses.replace(config, stock=True))
    )
    check_losses(ours, stock)


def test_training_on_a_named_file_writes_the_plot(tmp_path):
    plot = tmp_path / "loss.png"
    options = "--steps", 3, "--batch", 4, "--sequence", 8, "--layers", 1, "--dtype", "float32"
    printed = run_main(train_llama, "--text", __file__, "--plot", plot, *options)
    assert float(re.search(r"largest difference ([\d.]+)%", printed)[1]) < 0.01
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("split", ["features", "experts"])
@pytest.mark.slow
def test_the_mixture_of_experts_trains_within_1_percent_of_plain_jax(split):
    printed = launch(EXAMPLES / "train_moe.py", 2, "--split", split, "--steps", 80).stdout[0]
    first, last = map(float, re.search(r"jax_overlap: loss ([\d.]+) -> ([\d.]+)", printed).groups())
    assert last < 0.7 * first
    assert 0 < float(re.search(r"largest difference ([\d.]+)%", printed)[1]) < 1


def test_multihost_with_2_processes_of_2_devices():
    run = launch(EXAMPLES / "multihost.py", 2, "--steps", 15, devices_per_process=2, env=QUICK)
    check_multihost(run.stdout[0], 2, "xla")


def test_decoding_with_the_cache_equals_one_pass_of_the_stock_model(tmp_path):
    folder, prompt = write_random_checkpoint(tmp_path), list(b"Why is the sky blue?")
    mesh = make_mesh(data=1, tensor=3)
    with jax.set_mesh(mesh), jax_overlap.initialize(mesh, "tensor"):
        model, _ = load_model(folder, "float32")
        tokens, logits = zip(*generate.decode(model, prompt, 8), strict=True)
        config = dataclasses.replace(model.config, stock=True)
        structure = jax.tree.structure(jax.eval_shape(lambda: Llama(config, nnx.Rngs(0))))
        stock = jax.tree.unflatten(structure, jax.tree.leaves(model))
        expected, _ = jax.jit(Llama.__call__)(stock, np.array([[*prompt, *tokens[:-1]]]))
    np.testing.assert_allclose(logits, np.asarray(expected)[0, -8:], atol=1e-4)


def test_generate_from_a_folder(tmp_path):
    folder = write_random_checkpoint(tmp_path)
    arguments = "Hello", "--model", folder, "--tokens", 4, "--no-stop", "--json"
    printed = launch(
        EXAMPLES / "generate.py", 1, *arguments, devices_per_process=3, env=QUICK
    ).stdout[0]
    answer = json.loads(printed.splitlines()[-1])
    assert (answer["prompt"], len(answer["tokens"])) == (list(b"Hello"), 4)
    assert answer["text"] == bytes(answer["tokens"]).decode()


@pytest.mark.parametrize(
    ("ranks", "changes", "message"),
    [
        (2, {}, "2 tensor-parallel ranks cannot share 3 key-value heads"),
        (3, {"model_type": "mistral"}, "choose a Llama checkpoint"),
        (3, {"mlp_bias": True}, "its mlp_bias is True"),
        (3, {"num_hidden_layers": 3}, r"holds model\.layers\.2\."),
    ],
)
def test_checkpoints_that_cannot_be_served(tmp_path, ranks, changes, message):
    folder = write_random_checkpoint(tmp_path, **changes)
    with jax.set_mesh(make_mesh(data=1, tensor=ranks)), pytest.raises(ValueError, match=message):
        load_model(folder, "float32")

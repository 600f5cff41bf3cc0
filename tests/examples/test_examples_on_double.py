"""The examples through the real set-up and FFI handlers, one process a rank, on the CUDA double."""

import json
import re

import jax
import pytest

import cuda_double
import example_on_double
import jax_overlap
from example_support import PROMPTS, check_multihost, write_random_checkpoint
from jax_overlap._base import extension
from launching import launch
from op_support import XLA_FLAGS, described_calls, make_mesh

# isort: split
import generate
from huggingface_llama import load_model

pytestmark = [
    pytest.mark.skipif(bool(extension.missing()), reason="this is a build without CUDA"),
    pytest.mark.timeout(900),
]


def run_on_double(engine, processes, *arguments):
    """Rank 0's output, having checked that all ranks ran the same programs on `engine`."""
    env = {"CUDA_DOUBLE": cuda_double.build(), "XLA_FLAGS": XLA_FLAGS, "PYTHONHASHSEED": None}
    run = launch(example_on_double.__file__, processes, *arguments, env=env, timeout_s=240)
    counter = {"fused": "launches", "pipelined": "matmuls"}[engine]
    for (records,) in run.results("records"):
        assert records[counter] > 0 and not records["violations"], records
    (programs,), *others = run.results("programs")
    assert {call[0] for text in programs for call in described_calls(text)} == {engine}
    # XLA's sharded autotuner, which most GPU tests turn off, waits for a day if programs differ.
    # JAX 0.12's CPU collectives hang even if only the recorded call stacks do.
    differing = [rank for rank, theirs in enumerate(others, 1) if theirs != [programs]]
    assert not differing, f"ranks {differing} compiled other programs than rank 0"
    return run.stdout[0]


@pytest.mark.every_jax
def test_the_quickstart_runs_four_fused_calls():
    printed = run_on_double("fused", 2, "quickstart")
    assert re.findall(r"over 'tp' \(size 2\).*?: (\w+) \(", printed) == ["fused"] * 4


@pytest.mark.slow
def test_multihost_with_4_processes():
    printed = run_on_double("fused", 4, "multihost", "--tensor", 2, "--steps", 15)
    check_multihost(printed, 4, "fused")


def test_the_mixture_of_experts_trains_on_the_grouped_kernels():
    arguments = "--split", "experts", "--steps", 4, "--engine", "fused"
    printed = run_on_double("fused", 2, "train_moe", *arguments)
    assert float(re.search(r"largest difference ([\d.]+)%", printed)[1]) < 1


@pytest.mark.slow
def test_float32_decoding_on_the_pipelined_engine_gives_the_tokens_of_the_xla_engine(tmp_path):
    folder = write_random_checkpoint(tmp_path)
    options = "--model", folder, "--dtype", "float32", "--tokens", 32, "--no-stop", "--json"
    printed = run_on_double("pipelined", 3, "generate", *PROMPTS, *options, "--engine", "pipelined")
    answers = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    assert len(answers) == len(PROMPTS)

    mesh = make_mesh(data=1, tensor=3)
    with jax.set_mesh(mesh), jax_overlap.initialize(mesh, "tensor"):
        model, _ = load_model(folder, "float32", "xla")
        for answer in answers:
            steps = generate.decode(model, answer["prompt"], 32)
            assert answer["tokens"] == [token for token, _ in steps]

"""examples/generate.py against transformers, on 3 CPU ranks. `make test-reference` runs it."""

import pytest

from example_support import (
    check_half_precision,
    check_same_tokens,
    launch_worker,
    write_random_checkpoint,
)

pytestmark = [pytest.mark.reference, pytest.mark.timeout(900)]

LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def generate(model, *dtypes):
    return launch_worker("generate_worker.py", 3, model, *dtypes, timeout_s=800)


def test_the_default_model_gives_the_same_tokens():
    check_same_tokens(generate("HuggingFaceTB/SmolLM2-135M-Instruct", "float32"))


def test_a_random_checkpoint_in_each_dtype(tmp_path):
    run = generate(write_random_checkpoint(tmp_path), "float32", "bfloat16", "float16")
    check_same_tokens(run)
    check_half_precision(run, "bfloat16")
    check_half_precision(run, "float16")


def test_scaled_rotary_embeddings(tmp_path):
    folder = write_random_checkpoint(tmp_path, rope_parameters=LLAMA_3_ROPE)
    check_same_tokens(generate(folder, "float32"))

"""Runs examples/generate.py in each dtype, and has rank 0 compare it with transformers on a CPU.

Arguments: MODEL DTYPE... The dtype "host" is float32 through host memory.
"""

import contextlib
import json
import sys
import traceback
from unittest import mock

import jax
import numpy as np

import jax_overlap
from example_support import PROMPTS, groups_that_serve, run_main
from jax_overlap._base import state
from launching import report

# isort: split
import generate

TOKENS = 32


def run_example(name, dtype):
    """What the example printed for each prompt, with the logits and the calls behind it."""
    decode, seen = generate.decode, []

    def calls(model, length):
        tokens, cache = np.zeros((1, length), np.int32), model.empty_cache(1, length)
        found = []  # Under a trace, `explain` lists the program's own calls, and compiles nothing.
        jax.eval_shape(lambda *a: found.extend(jax_overlap.explain(*a)), model, tokens, 0, cache)
        return [(c.collective, c.engine) for c in found]

    def steps(model):
        """Of the calls that decode a token."""
        arguments = model, np.zeros((1, 1), np.int32), 0, 0, model.empty_cache(1, 16)
        return [
            c.epilogue for c in jax_overlap.explain(generate.forward.lower(*arguments).compile())
        ]

    def watched(model, prompt, count):
        seen.append({"logits": []})
        if len(seen) == 1:
            (seen[0]["link"],) = (group.link for group in state.live())
            seen[0] |= {"prefill": calls(model, jax.device_count()), "decode": calls(model, 1)}
            seen[0]["steps"] = steps(model)
        for token, logits in decode(model, prompt, count):
            seen[-1]["logits"].append(logits)
            yield token, logits

    transport, dtype = ("host", "float32") if dtype == "host" else ("auto", dtype)
    own = PROMPTS if dtype == "float32" else (PROMPTS[0], "--engine", "fused")
    if dtype == "float32" and jax.default_backend() == "gpu":
        own = (*own, "--engine", "pipelined")  # On so few rows, auto would take xla.
    options = "--model", name, "--dtype", dtype, "--tokens", TOKENS, "--no-stop", "--json"
    with mock.patch.object(generate, "decode", watched):
        printed = run_main(generate, *own, *options, "--transport", transport)
    return [json.loads(line) | seen[i] for i, line in enumerate(printed.splitlines())]


def compare(name, dtype, answers):
    import torch
    from transformers import LlamaForCausalLM

    dtypes = "float32", dtype.replace("host", "float32")
    exact, rounded = (LlamaForCausalLM.from_pretrained(name, dtype=d) for d in dtypes)
    exact.generation_config.eos_token_id = None

    @torch.no_grad
    def logits(model, answer):
        tokens = torch.tensor([answer["prompt"] + answer["tokens"][:-1]])
        return model(tokens).logits[0, -TOKENS:].float().numpy()

    for answer in answers:
        expected = logits(exact, answer)
        found = {"error": np.stack(answer.pop("logits")), "their_error": logits(rounded, answer)}
        for key, values in found.items():
            answer[key] = float(np.linalg.norm(values - expected) / np.linalg.norm(expected))
        prompt = torch.tensor([answer["prompt"]])
        greedy = exact.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=TOKENS, do_sample=False
        )
        report(dtype, answer | {"expected": greedy[0, prompt.shape[1] :].tolist()})


def main():
    name, *dtypes = sys.argv[1:]
    jax_overlap.distributed_init()
    answers = {}
    with groups_that_serve() if jax.default_backend() == "cpu" else contextlib.nullcontext():
        for dtype in dtypes:
            try:
                answers[dtype] = run_example(name, dtype)
            except Exception:
                traceback.print_exc()
    if jax.process_index() == 0:
        for dtype, each in answers.items():
            compare(name, dtype, each)


if __name__ == "__main__":
    main()

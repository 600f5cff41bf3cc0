"""One process: trains the Llama on the fused engine on an N x 2 mesh, then runs multihost.py.

Arguments: STEPS, then any FP8 recipes to train with instead. The stock layers train on one device,
because processes that share a GPU take as long over XLA's collectives as over ours.
"""

import contextlib
import dataclasses
import sys
import time
import traceback

import jax
import numpy as np

import jax_overlap
from example_support import groups_that_serve, run_main
from launching import report

# isort: split
import multihost
import train_llama
from llama import Config, Llama

AXES = "data", "tensor"
CONFIG = Config(layers=1, engine="fused")


def train(config):
    text, steps = train_llama.read_text(None), int(sys.argv[1])
    return train_llama.train(config, text, steps=steps, batch=16, sequence=64, learning_rate=2e-3)


def ours(config=CONFIG):
    mesh = jax.make_mesh((jax.device_count() // 2, 2), AXES)
    with jax.set_mesh(mesh), jax_overlap.initialize(mesh, "tensor", timeout_s=20):
        model = jax.eval_shape(lambda: Llama(config, train_llama.nnx.Rngs(0)))
        calls = jax_overlap.explain(Llama.__call__, model, np.zeros((16, 64), np.int32))
        found = {"engines": [c.engine for c in calls], "dtypes": sorted({c.dtype for c in calls})}
        return found | {"losses": train(config).tolist()}


def quantized():
    return {recipe: ours(dataclasses.replace(CONFIG, quantize=recipe)) for recipe in sys.argv[2:]}


def several_hosts():
    return run_main(multihost, "--tensor", 2, "--steps", 15, "--engine", "fused")


def stock():
    with jax.set_mesh(jax.make_mesh((1, 1), AXES, devices=jax.local_devices())):
        return train(dataclasses.replace(CONFIG, stock=True)).tolist()


def main():
    jax_overlap.distributed_init()
    parts = [quantized] if sys.argv[2:] else [ours, several_hosts]
    parts += [stock] * (jax.process_index() == 0)
    with groups_that_serve() if jax.default_backend() == "cpu" else contextlib.nullcontext():
        for part in parts:
            started = time.monotonic()
            try:
                report(part.__name__, part())
            except (Exception, SystemExit):
                traceback.print_exc()
            report("seconds", [part.__name__, round(time.monotonic() - started, 1)])


if __name__ == "__main__":
    main()

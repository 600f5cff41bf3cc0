"""Rehearses MaxText's own training step for 8 GPUs on one, stock and with `rewrite=True`."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import maxtext_offline
import rehearsing
from jax.sharding import Mesh

from jax_overlap._measure import session
from jax_overlap._measure.noise import noise

_SETTINGS = """
    override_model_config=true base_num_decoder_layers=4 max_target_length=4096
    compile_topology=a3 compile_topology_num_slices=1
"""
_LAYOUTS = {
    "tensor_sequence": "ici_fsdp_parallelism=2 ici_tensor_sequence_parallelism=4 "
    "per_device_batch_size=0.5",
    "tensor": "ici_fsdp_parallelism=2 ici_tensor_parallelism=4 per_device_batch_size=0.5",
    "fsdp": "ici_fsdp_parallelism=8 per_device_batch_size=2",
}


class _Lowered(Exception):
    """Carries the step out of MaxText, which would compile it."""


def lower_step(arguments: list[str], mesh: Mesh) -> jax.stages.Lowered:
    from maxtext.trainers.pre_train import train_compile

    def stop(lowered: jax.stages.Lowered, **_: Any) -> None:
        raise _Lowered(lowered)

    try:
        with (
            mock.patch.object(train_compile, "get_topology_mesh", return_value=mesh),
            mock.patch.object(jax.stages.Lowered, "compile", stop),
            contextlib.redirect_stdout(sys.stderr),
        ):
            train_compile.main(arguments)
    except _Lowered as found:
        return found.args[0]
    raise RuntimeError("MaxText compiled no step")


def draw(compiled: Any, vocabulary: int, head_size: int) -> list[Any]:
    """The state as at the start of training, a batch of random tokens, and whatever follows.

    The tokens lie in rank 0's share of the embedding, since no peer adds the other rows.
    """

    def leaf(path: Any, aval: Any, sharding: Any) -> jax.Array:
        name = jax.tree_util.keystr(path)
        if sharding is None:  # The step does not read it.
            return aval
        kind = jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding)
        if "kernel" in name or "embedding" in name:
            # MaxText scales the query's weight, and not the attention's logits.
            deviation = 0.02 * (head_size**-0.5 if "query" in name else 1)
            return noise(kind, len(name), 0 if "opt_state" in name else deviation)
        return jax.jit(functools.partial(filled, name, kind), out_shardings=sharding)()

    def filled(name: str, kind: jax.ShapeDtypeStruct) -> jax.Array:
        if jnp.issubdtype(kind.dtype, jax.dtypes.prng_key):
            return jnp.broadcast_to(jax.random.key(0, dtype=kind.dtype), kind.shape)
        if "position" in name:
            return jax.lax.broadcasted_iota(kind.dtype, kind.shape, 1)
        if name.endswith(("['inputs']", "['targets']")):
            return jax.random.randint(jax.random.key(len(name)), kind.shape, 0, vocabulary)
        ones = "opt_state" not in name and ("scale" in name or "segmentation" in name)
        return jnp.full(kind.shape, ones, kind.dtype)

    return list(jax.tree.map_with_path(leaf, compiled.in_avals[0], compiled.input_shardings[0]))


def stepping(compiled: Any, arguments: list[Any]) -> Callable[[], Any]:
    """The step takes its state by donation, so each run gets the last one's."""

    def step() -> Any:
        arguments[0], metrics = compiled(*arguments)
        return metrics

    return step


def rehearse(axis: str, args: argparse.Namespace, devices: list[jax.Device]) -> rehearsing.Result:
    from maxtext.configs import pyconfig
    from maxtext.utils import maxtext_utils

    settings = *_SETTINGS.split(), *_LAYOUTS[axis].split(), *args.settings
    arguments = maxtext_offline.arguments(*settings)
    config = pyconfig.initialize(arguments)
    mesh = Mesh(maxtext_utils.create_device_mesh(config, devices), config.mesh_axes)
    lowered = {}
    for form in [(r, s) for r in (False, True) for s in {False, args.operands}]:
        with rehearsing.lowering(mesh, axis, *form):
            lowered[form] = lower_step(arguments, mesh)
    lowerings = {form: functools.partial(lowered.__getitem__, form) for form in lowered}
    jobs, say = os.cpu_count() or 1, session.progress()
    (programs,) = session.compile_all([lowerings], jobs, say, first=(False, False))
    stock, ours = programs[False, False], programs[True, False]
    result = rehearsing.Result.of(f"MaxText, {axis}", stock, ours, devices[0].device_kind)
    if not args.preview:
        arrays = draw(stock, config.vocab_size // len(devices), config.head_dim)
        with rehearsing.running(mesh, axis):
            result.time(stepping(stock, arrays), stepping(ours, arrays), args.repeats, args.rounds)
            for rewritten in (False, True) if args.operands else ():
                result.check(stepping(programs[rewritten, True], arrays))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="NAME=VALUE", help="for MaxText")
    parser.add_argument("--axis", choices=_LAYOUTS, action="append", help="default: each")
    rehearsing.add_arguments(parser)
    args = parser.parse_args()
    maxtext_offline.prepare(parser)
    devices, results = rehearsing.devices(args), []
    for axis in args.axis or _LAYOUTS:
        results.append(rehearse(axis, args, devices))
        rehearsing.save(results, args.json)
    rehearsing.show(results)


if __name__ == "__main__":
    main()

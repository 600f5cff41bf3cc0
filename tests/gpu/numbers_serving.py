"""Number cases of the serving kernel: the three collectives, the residual, the norm and sequels."""

import functools
import itertools

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from gpu.numbers_cases import BF16, F16, F32, Batch, case, forward, matrix, transposed
from gpu.numbers_mlp import EXACT
from gpu.numbers_rig import relative_errors
from jax_overlap import collective_matmul
from jax_overlap._base import extension, state
from jax_overlap._engines import registry
from jax_overlap._engines.epilogue import EarlyNorm, Norm, Residual, Sequel
from jax_overlap._engines.interface import Launch
from jax_overlap._engines.kinds import ALL_REDUCE
from jax_overlap._engines.problem import Problem
from op_support import COLLECTIVES, cuda_text, described_calls, put

COLUMNS, ROWS, EPSILON = P(None, "tp"), P("tp"), 0.5


def expect_served(rig, fn, *args, **steps):
    """Each of its calls goes to the serving kernel, with these attributes of its epilogue."""
    for engine, call, tuning in described_calls(cuda_text(fn, *args)):
        rig.expect(extension.load().ENGINES[engine].needs(call, tuning).lines, f"{call} is pulled")
        found = {name: call[f"epilogue_{name}"] for name in steps}
        rig.expect(found == steps, f"the call's steps are {found}")


def rms_norm(y, scale):
    return y / np.sqrt(np.square(y).mean(-1, keepdims=True) + EPSILON) * scale


def expect_as_close_as_xla(rig, label, step, placed, expected, calls):
    errors = {}
    for engine, count in (rig.engine, calls), ("xla", 0):
        program = rig.compile(functools.partial(step, engine), *placed, calls=count)
        errors[engine] = relative_errors(program(*placed), expected)
    ratio = max(error / errors["xla"][path] for path, error in errors[rig.engine].items())
    rig.figures[f"{label}_over_xla"] = round(ratio, 2)
    rig.expect(ratio <= 1.1 and max(errors["xla"].values()) < 0.02, f"{label}: {errors}")


@case(2, 3, 4, 8, pipelined=(), lines=True)
def serving_exact(rig):
    """Each collective, with one hop and two, in both dtypes and layouts."""
    layers = [matrix(collective, 19, 136, 200, bias=True) for collective in COLLECTIVES]
    layers += [matrix("all_reduce", 1, 72, 200), matrix("all_reduce", 523, 72, 1032)]
    forms = itertools.cycle([(forward, BF16), (transposed, F16)])
    batch = Batch(
        rig, [make(rig, layer, dtype) for layer, (make, dtype) in zip(layers, forms, strict=False)]
    )
    for check, inputs in zip(batch.checks, batch.draw()[1], strict=True):
        expect_served(rig, check.fn, *inputs)
    batch.run()


@case(2, 3, 4, 8, pipelined=(), lines=True)
def serving_norm(rig):
    """The residual is exact, and the norm as close to float32 as XLA's."""
    check_norm(rig, "all_reduce", P(), BF16)
    check_norm(rig, "reduce_scatter", ROWS, F32)


def check_norm(rig, collective, split, scale_dtype):
    specs, rows, k, n = (COLUMNS, ROWS, split, P()), 11 * rig.ranks, 40 * rig.ranks, 1032
    options = {"axis_name": "tp", "collective": collective, "norm_eps": EPSILON}

    def step(engine, *arrays):
        def local(x, w, residual, scale):
            return collective_matmul(
                x, w, residual=residual, norm_scale=scale, engine=engine, **options
            )

        return jax.shard_map(local, mesh=rig.mesh, in_specs=specs, out_specs=split)(*arrays)

    arrays = (
        rig.sparse((rows, k), 8 / k),
        rig.integers((k, n)),
        rig.integers((rows, n)),
        rig.normal((n,)),
    )
    dtypes = BF16, BF16, BF16, scale_dtype
    placed = [put(rig.mesh, *each) for each in zip(arrays, specs, dtypes, strict=True)]
    ours, y = functools.partial(step, rig.engine), arrays[0] @ arrays[1] + arrays[2]
    form = "wide" if scale_dtype == F32 else "narrow"
    expect_served(rig, ours, *placed, adds_residual=True, norm_scale=form)
    rig.expect_exact(collective, rig.compile(ours, *placed, calls=1)(*placed)[0], y)
    expect_as_close_as_xla(
        rig, collective, lambda *args: step(*args)[1], placed, rms_norm(y, arrays[3]), 1
    )


@case(2, 3, 4, 8, pipelined=(), lines=True)
def serving_sequel(rig):
    """A gated sequel whose norm is folded, and Gemma's two norms before three matmuls."""
    if rig.dry:
        return
    rows, k, n, wide = 70, 40 * rig.ranks, 264, 72 * rig.ranks
    x, w, residual = rig.normal((rows, k)), rig.normal((k, n)) / 8, rig.normal((rows, n))
    early, late, ups = (
        rig.normal((n,)),
        rig.normal((n,)),
        [rig.normal((n, wide)) / 8 for _ in "qkv"],
    )
    specs = COLUMNS, ROWS, P(), P(), P(), [COLUMNS] * 3
    placed = jax.tree.map(
        lambda spec, a: put(rig.mesh, a, spec, BF16), specs, (x, w, residual, early, late, ups)
    )

    def step(gemma, engine, *arrays):
        def local(x, w, residual, early, late, ups):
            parts = ups if gemma else ups[:2]
            sequel = Sequel((72,) * len(parts), False, "none" if gemma else "silu", not gemma, True)
            steps = [EarlyNorm.of(BF16, EPSILON, True)] * gemma
            steps += [Residual(), Norm.of(BF16, EPSILON, gemma), sequel]
            operands = {"x": [x[None]], "w": [w], "residual": [residual[None]], "sequel": parts}
            operands |= {"early_norm_scale": [early], "norm_scale": [late]}
            problem = Problem.of(ALL_REDUCE, rig.ranks, operands, epilogue=tuple(steps))
            assert registry.FUSED.share_of(problem) == problem
            call = Launch(
                state.find(rig.mesh.shape_tuple, ("tp",)), problem, operands, axes=("tp",)
            )
            return [y[0] for y in registry.ENGINES[engine].launch(call)[2:]]

        mapped = jax.shard_map(
            local, mesh=rig.mesh, in_specs=specs, out_specs=COLUMNS, check_vma=False
        )
        return mapped(*arrays)

    gate, up, _ = (rms_norm(x @ w + residual, late) @ each for each in ups)
    normed = rms_norm(rms_norm(x @ w, 1 + early) + residual, 1 + late)
    for gemma, expected in enumerate([[EXACT["silu"](gate) * up], [normed @ each for each in ups]]):
        own = functools.partial(step, bool(gemma))
        expect_as_close_as_xla(rig, "gemma" if gemma else "folded", own, placed, expected, 1)

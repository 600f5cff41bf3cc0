"""Takes a program's partitioned HLO from XLA's GPU compiler, and runs it on CPU devices.

There the `xla` engine stands in for our custom calls. Every device gets data of its own, even
where the program expects copies. Only the split of tokens may count on those, and its tests say so.
"""

import contextlib
import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.lib import _jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jax_overlap._base import state
from jax_overlap._base.compat import jax_version
from jax_overlap._engines import registry
from jax_overlap._engines.choice import FallbackWarning
from jax_overlap._engines.epilogue import Sequel
from jax_overlap._engines.interface import Launch
from jax_overlap._engines.problem import Guest, Problem
from jax_overlap._hlo.graph import EMPTY
from jax_overlap._hlo.module import Module
from jax_overlap._op.explain import explain_module
from jax_overlap._rewrite import hook, report
from op_support import make_mesh
from preview_support import needs_preview

needs_rewrite = [
    needs_preview,
    pytest.mark.skipif(not jax_version.calls_hlo_passes(), reason="JAX 0.10 has no HLO passes"),
]
QUICK = {"xla_gpu_enable_triton_gemm": False}
# With YNNPACK, JAX 0.11 cannot run some float32 products of bfloat16 operands.
_ON_CPU = {"xla_cpu_experimental_ynn_fusion_type": "", "xla_backend_optimization_level": 0}


@dataclasses.dataclass
class Rewritten:
    before: bytes
    after: bytes
    compiled: jax.stages.Compiled | None = None

    @property
    def report(self):
        module = Module(self.after)
        return explain_module(module, hook.groups_in(module))

    def results(self, mesh):
        return run_on_cpu(self.after, mesh, normal=False)

    def assert_same_results(self, mesh, tolerance=0.0, specs=None):
        """Exactly, on small integers, or within a share of each result's root mean square.

        With the arguments' `specs`, devices that should hold copies do.
        """
        results = [run_on_cpu(each, mesh, tolerance, specs) for each in (self.before, self.after)]
        for before, after in zip(*results, strict=True):
            error = np.sqrt(np.square(after - before).mean())
            assert error <= tolerance * np.sqrt(np.square(before).mean()), self.report
        assert any(map(np.any, results[0]))


def rewritten(lowered):
    """Compiles only as far as the pass."""
    found = []

    def stop_there(serialized):
        found.append(serialized)
        raise FallbackWarning("enough")

    with mock.patch.object(hook, "run", stop_there), pytest.raises(jax.errors.JaxRuntimeError):
        lowered.compile()
    return Rewritten(found[0], hook.run(found[0]) or found[0])


def compiled_whole(lowered, options=None):
    """Goes on through the rest of XLA's GPU compiler."""
    found, run = [], hook.run

    def watch(serialized):
        found.extend([serialized, run(serialized) or serialized])
        return found[-1]

    with mock.patch.object(hook, "run", watch):
        compiled = lowered.compile(options)
    return Rewritten(*found, compiled)


def run_on_cpu(serialized, preview_mesh, normal, specs=None):
    mesh = make_mesh(AxisType.Auto, **preview_mesh.shape)
    module = Module(serialized)
    for computation in module.computations.values():
        for instruction in computation.instructions:
            instruction.ClearField("sharding")
    code = _jax.mlir.hlo_to_stablehlo(module.serialize())
    with mlir.make_ir_context():
        signature = ir.SymbolTable(ir.Module.parse(code).operation)["main"].type
        inputs = [_aval(each) for each in signature.inputs]
        outputs = [_aval(each) for each in _flat(signature.results)]

    program = Primitive("partitioned_program")
    program.multiple_results = True
    program.def_abstract_eval(lambda *_: outputs)
    mlir.register_lowering(program, lambda ctx, *args: _inline(ctx, code, args))
    spec = P(mesh.axis_names)

    @functools.partial(jax.jit, compiler_options=_ON_CPU)
    @jax.shard_map(mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    def run(*arrays):
        return [y[None] for y in program.bind(*(array[0] for array in arrays))]

    rng = np.random.default_rng(0)

    def draw(aval):
        shape = (mesh.size, *aval.shape)
        if not jnp.issubdtype(aval.dtype, jnp.floating):
            return rng.integers(0, 2, shape).astype(aval.dtype)
        if normal:
            return (rng.standard_normal(shape) / 8).astype(aval.dtype)
        return (rng.integers(-1, 2, shape) * (rng.random(shape) < 0.25)).astype(aval.dtype)

    def copied(array, own):
        grid = array.reshape(*mesh.axis_sizes, *array.shape[1:])
        split = jax.tree.leaves(tuple(own))
        first = grid[tuple(slice(None if name in split else 1) for name in mesh.axis_names)]
        return np.broadcast_to(first, grid.shape).reshape(array.shape)

    pairs = zip(map(draw, inputs), specs or [spec] * len(inputs), strict=True)
    return [np.asarray(y, float) for y in run(*(copied(*pair) for pair in pairs))]


def _flat(types):
    for each in types:
        if isinstance(each, ir.TupleType):
            yield from _flat(each.get_type(i) for i in range(each.num_types))
        else:
            yield each


def _aval(tensor):
    names = {"bf16": "bfloat16", "f16": "float16", "f32": "float32", "i1": "bool", "i32": "int32"}
    names |= {
        "ui8": "uint8",
        "ui32": "uint32",
        "f8E4M3FN": "float8_e4m3fn",
        "f8E5M2": "float8_e5m2",
    }
    return jax.core.ShapedArray(tuple(tensor.shape), jnp.dtype(names[str(tensor.element_type)]))


def _inline(ctx, code, arguments):
    module = ir.Module.parse(code)
    calls = []

    def note(op):
        target = op.name == "stablehlo.custom_call" and str(op.attributes["call_target_name"])
        if target and ("jax_overlap" in target or EMPTY in target):
            calls.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(note)
    for op in calls:
        with ir.InsertionPoint(op):
            _replace_by_lax(ctx, op) if op.operands else _replace_by_nan(op)
    name = mlir.merge_mlir_modules(ctx.module_context.module, "partitioned", module)
    main = ir.SymbolTable(ctx.module_context.module.operation)[name]
    results = func.CallOp(main, list(arguments)).results
    if isinstance(results[0].type, ir.TupleType):
        count = results[0].type.num_types
        return [stablehlo.get_tuple_element(results[0], i) for i in range(count)]
    return results


def _replace_by_nan(op):
    aval = _aval(op.results[0].type)
    op.results[0].replace_all_uses_with(mlir.ir_constant(np.full(aval.shape, np.nan, aval.dtype)))
    op.erase()


def _results(group, problem, operands):
    """The `xla` engine has neither stacks nor guests."""
    (slot,) = operands["slot"] or [None]
    if problem.slots and not problem.keeps:
        picked = [lax.dynamic_index_in_dim(v, slot, 0) for v in operands["preactivation"]]
        operands = operands | {"preactivation": picked}
    plain = dataclasses.replace(problem, slots=0, guest=Guest())
    on_host = {
        name: functools.partial(getattr(lax, name), axis_index_groups=group.by_host)
        for name in ("all_gather", "psum", "psum_scatter")
    }
    with mock.patch.multiple(lax, **on_host) if group.hosts > 1 else contextlib.nullcontext():
        ys = registry.FALLBACK.launch(Launch(group, plain, operands, axes=group.axes))
    for i, stack in enumerate(operands["stack"], 1):
        ys[i] = lax.dynamic_update_index_in_dim(stack, ys[i].reshape(stack.shape[1:]), slot, 0)
    return ys + ([operands["guest"][0].T @ operands["guest"][1]] if problem.guest else [])


def _replace_by_lax(ctx, op):
    """The arrays must have the shapes that the attributes state."""
    text = str(op)
    stated = report.attributes_in(text)
    (group,) = (group for group in state.live() if group.key == stated["group"])
    is_tuple = isinstance(op.results[0].type, ir.TupleType)
    avals = [_aval(operand.type) for operand in op.operands]
    results = [_aval(each) for each in _flat(result.type for result in op.results)]

    def with_lax(position, *arrays):
        problem = Problem.from_attributes(stated)
        operands = problem.named(arrays)
        assert problem.ranks == group.host_ranks and problem.flat(operands) == list(arrays)
        assert problem.on(operands) == problem
        assert {x.dtype.name for x in operands["x"]} == {problem.x.dtype}
        assert {w.dtype.name for w in operands["w"]} == {problem.w.dtype}
        placed, ys = (
            position == Launch(group, problem, {}).mesh_position(),
            _results(group, problem, operands),
        )
        ys = [
            jnp.where(placed, y, jnp.zeros_like(y)).reshape(r.shape)
            for y, r in zip(ys, results, strict=False)
        ]
        if any(isinstance(step, Sequel) and step.folds for step in problem.epilogue):
            ys[1] = jnp.full_like(ys[1], jnp.nan)
        if problem.drops_gathered:
            gathered = len(problem.widths)
            ys[gathered] = jnp.full_like(ys[gathered], jnp.nan)
        return ys + [jnp.zeros(r.shape, r.dtype) for r in results[len(ys) :]]

    inner = ctx.replace(primitive=None, avals_in=avals, avals_out=results)
    values = mlir.lower_fun(with_lax)(inner, *op.operands)
    for old, new in zip(op.results, [stablehlo.tuple(values)] if is_tuple else values, strict=True):
        old.replace_all_uses_with(new)
    op.erase()

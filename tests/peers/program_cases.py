"""Cases of what XLA and JAX do around our calls. They run on a GPU, and on the CUDA double."""

import itertools
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_overlap
from jax_overlap._base import extension
from jax_overlap._engines import choice
from op_support import COLLECTIVES, count_calls, on_stream, put
from peers.rig import Program

_ROWS, _WIDTH = 8, 24


def _unpack(flat, offset, numpy):
    """x, w and the bias, one after the other from `offset` on."""
    sizes = [_ROWS * _WIDTH, _WIDTH * _WIDTH, _WIDTH]
    starts = itertools.accumulate([offset, *sizes])
    x, w, bias = (flat[start : start + size] for start, size in zip(starts, sizes, strict=False))
    return numpy.reshape(x, (_ROWS, _WIDTH)), numpy.reshape(w, (_WIDTH, _WIDTH)), bias


def _flat_reference(flats, offset):
    """By collective, what each rank returns. `flats` is by rank."""
    xs, ws, biases = zip(*(_unpack(flat, offset, np) for flat in flats), strict=True)
    total = sum(x @ w for x, w in zip(xs, ws, strict=True))
    products = [np.concatenate(xs) @ w for w in ws], np.split(total, len(xs)), [total] * len(xs)
    return [np.stack([y + b for y, b in zip(ys, biases, strict=True)]) for ys in products]


def slices_of_a_flat_buffer(rig):
    """XLA passes such slices in place. In the scan, each layer's start has another alignment."""
    mesh, layers, offset = rig.mesh(), 9, 5
    length = offset + (_ROWS + _WIDTH + 1) * _WIDTH

    def calls(flat, offset):
        x, w, bias = _unpack(flat, offset, jnp)
        options = {"axis_name": "tp", "engine": rig.engine}
        ys = [
            jax_overlap.collective_matmul(x, w, bias=bias, collective=kind, **options)
            for kind in COLLECTIVES[:2]
        ]
        return [*ys, jax_overlap.collective_matmul(x, w, collective="all_reduce", **options) + bias]

    def scanned(flat):
        def layer(_, index):
            start = index * length + offset
            return None, calls(jax.lax.dynamic_slice(flat, (start,), (length - offset,)), 0)

        return jax.lax.scan(layer, None, jnp.arange(layers))[1]

    def local(flat):
        (flat,) = flat
        return jax.tree.map(lambda y: y[None], (calls(flat, offset), scanned(flat)))

    flats = rig.integers((mesh.size, layers * length))
    by_layer = [_flat_reference(flats, i * length + offset) for i in range(layers)]
    expected = by_layer[0], [np.stack(ys, axis=1) for ys in zip(*by_layer, strict=True)]
    inputs = [put(mesh, flats, P("tp"))]
    with pytest.MonkeyPatch.context() as patch, rig.group(mesh):
        if rig.double:  # XLA:CPU would copy them.
            patch.setattr(rig.double.settings, "offset", 2 * offset)
        mapped = jax.shard_map(local, mesh=mesh, in_specs=P("tp"), out_specs=P("tp"))
        options = {"xla_cpu_enable_concurrency_optimized_scheduler": False} if rig.double else {}
        compiled = jax.jit(mapped).lower(*inputs).compile(options)
        assert count_calls(compiled.as_text()) == 6
        rig.figures["in_place"] = compiled.as_text().count("kind=kCustom")
        for _ in range(3):
            Program(compiled, inputs, expected).assert_exact()


def mesh_of_one_shape_without_a_group(rig):
    """One function serves both meshes, so they share its trace."""
    opened, other = (rig.mesh(range(start, start + 2), tp=2) for start in (0, 2))
    dtype, rows = (jnp.bfloat16, 8) if rig.engine == "fused" else (jnp.float32, 256)
    layer = rig.layer(opened, rows=rows)
    inputs = layer.inputs(opened, rig.integers)
    fn = jax.jit(layer.function(opened.abstract_mesh))
    choice._warn_once.cache_clear()
    with rig.group(opened):
        for mesh, engine in ((opened, rig.engine), (other, "xla"), (opened, rig.engine)):
            if not mesh.local_devices:
                continue
            placed = layer.place_inputs(mesh, inputs, dtype)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                compiled = fn.lower(*placed).compile()
            warned = [str(w.message) for w in caught if w.category is jax_overlap.FallbackWarning]
            assert len(warned) == (engine == "xla") and all("other devices" in w for w in warned)
            assert count_calls(compiled.as_text()) == (engine != "xla")
            assert [call.engine for call in jax_overlap.explain(fn, *placed)] == [engine]
            Program(compiled, placed, layer.results(inputs)).assert_exact()
        rig.meet()


def calls_on_two_streams(rig):
    """They have one shape, so calls that ran at once would mix their data."""
    mesh = rig.mesh()
    layer = rig.layer(mesh, "reduce_scatter", rows=256)
    inputs = [layer.inputs(mesh, rig.integers) for _ in range(4)]
    placed = [layer.place_inputs(mesh, each) for each in inputs]

    def local(*sets):
        def call(x, ws, _):
            options = {"axis_name": "tp", "collective": layer.collective, "engine": rig.engine}
            return (jax_overlap.collective_matmul(x, ws[0], **options),)

        return [on_stream(call, 1 + i % 2)(*each) for i, each in enumerate(sets)]

    in_specs, out_specs = layer.specs()
    mapped = jax.shard_map(local, mesh=mesh, in_specs=(in_specs,) * 4, out_specs=[out_specs] * 4)
    with rig.group(mesh):
        compiled = jax.jit(mapped).lower(*placed).compile()
        assert count_calls(compiled.as_text()) == 4 and "stream_annotation" in compiled.as_text()
        program = Program(compiled, placed, [layer.results(each) for each in inputs])
        for results in [program() for _ in range(10)]:
            program.assert_exact(results)


def reserved_sms_stay_free(rig):
    """While the first rank's call waits for the others, a kernel on 16 SMs comes and goes."""
    mesh, crowd = rig.mesh(), extension.load().rig.Crowd(0)
    for reserved in (16, 0):
        with rig.group(mesh, reserved_sms=reserved):
            program = rig.program(mesh, rows=2048)
            program.assert_exact()
            rig.meet()
            if rig.process == 0:
                results = program()
                time.sleep(0.2)
                crowd.hold(16)
                assert crowd.arrives(1.0) == bool(reserved), f"with reserved_sms={reserved}"
                assert not reserved or crowd.release()
                assert not jax.tree.leaves(results)[0].is_ready()
            rig.meet()
            program.assert_exact(results if rig.process == 0 else None)
            assert crowd.release()

"""A stand-in for the native rig and the kernel, so that the benchmark's Python runs on CPU.

It follows kernels/fused/workspace.h byte by byte in NumPy, sharing nothing with the benchmark's own
reference. Its clock advances by known amounts, so tests can predict every figure.
"""

import collections
import importlib.util
import json
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax.experimental import io_callback

import bench_double_grouped
from jax_overlap import cli
from jax_overlap._base import extension
from jax_overlap._measure import native

BF16 = ml_dtypes.bfloat16
CALL_US = {"card": 110.0, "pcie": 230.0, "paced": 120.0}
COPY_US = {"card": 20.0, "pcie": 200.0}
DOT_US = 100.0
HIDDEN_US = 11.0


def element_index(rows, columns, owners=1):
    """Where each element of a partial product lies: partial_offset(), in elements."""
    row, column = np.indices((rows, columns))
    owner, column = np.divmod(column, columns // owners)
    strip, vector = column // 64 * owners + owner, column % 64 // 8
    offset = (strip * rows + row) * 128 + (vector ^ (row & 7)) * 16
    return offset // 2 + column % 8


def spread(scale, shape, scaling, lines_in_block):
    """Each element's scale in a `[K, lines]` operand."""
    if scaling == "block":
        return scale.repeat(128, 0).repeat(lines_in_block, 1)[: shape[0], : shape[1]]
    return np.broadcast_to(scale, shape)


def decode(attributes):
    p = types.SimpleNamespace(**attributes)
    p.ns, p.ks, p.transposed = p.n.tolist(), p.k.tolist(), p.w_layout == "column_major"
    p.n, p.k = sum(p.ns), sum(p.ks)
    p.owners = p.ranks if p.hidden else 1
    p.scaled = p.x_scaling != "none"
    return p


def needs(attributes, knobs):
    if attributes["experts"]:
        return bench_double_grouped.needs(decode(attributes))
    p = decode(attributes)
    if p.kind == "all_gather":
        workspace_bytes = p.rows * p.k // p.owners * jnp.dtype(p.x_dtype).itemsize
        workspace_bytes += 4 * p.rows * -(-p.k // 128) * p.scaled
    else:
        rows = p.rows * (p.ranks if p.kind == "reduce_scatter" else 1)
        workspace_bytes = rows * -(-p.n // p.owners // 64) * 128
    small = workspace_bytes <= 4096 and knobs.get("hop_bytes", 0) >= 0
    pushes = p.kind == "all_reduce" and small
    return types.SimpleNamespace(
        workspace_bytes=workspace_bytes,
        scratch_bytes=0,
        one_hop=pushes and knobs.get("hops") != 2,
        pushes=pushes,
        lines=False,
    )


def refusal(attributes):
    p = decode(attributes)
    if (p.k if p.kind == "all_gather" else p.n) % p.owners:
        return "the ranks cannot split the hidden dimension"
    return "" if p.k % 8 == 0 else "K must be a multiple of 8"


class Double:
    """`tamper(double, results)` may spoil a call after it has run."""

    def __init__(self, monkeypatch):
        self.tamper = lambda double, results: None
        self.host_ahead = lambda: True
        self.fault_text = ""
        self.clock_us = 0.0
        self.link = None
        self.peers = {}
        self.opened = []
        self.closed = False
        self.weights_in_burst = []
        rig = types.SimpleNamespace(
            Mirror=self._allocate,
            prepare_stopwatch=lambda device: None,
            read_stopwatch=lambda device: (self.clock_us, self.host_ahead()),
        )
        module = types.SimpleNamespace(
            rig=rig,
            ENGINES={"fused": types.SimpleNamespace(refusal=refusal, needs=needs)},
            fused_clusters=lambda device: 2,
            device_facts=lambda device: types.SimpleNamespace(uuid=f"GPU-{device}"),
            tiles_ns=lambda *_: 0.0,
            trace_events=lambda problem, *_: 1 if problem["experts"] else 9,
        )
        monkeypatch.setattr(extension, "load", lambda: module)
        monkeypatch.setattr(extension, "register_handlers", lambda: None)
        monkeypatch.setattr(extension, "rig", lambda: rig)
        monkeypatch.setattr(native, "require_gpu", lambda: None)
        monkeypatch.setattr(jax.ffi, "ffi_call", self._ffi_call)
        monkeypatch.setattr("jax_overlap._measure.on_mirror.dots", self._dots)
        monkeypatch.setattr("jax_overlap._measure.mirror_case._fp8_dots", self._fp8_dots)
        monkeypatch.setattr("jax_overlap._measure.stopwatch._MOST_CALLS", 2)

    # The native Mirror.

    def _allocate(self, device, peers, workspace_bytes, timeout_s, through_host):
        self.most_peers, self.workspace = peers, np.zeros(workspace_bytes // 2, BF16)
        return self

    def open(self, key, ranks, clusters, rehearses):
        assert ranks - 1 <= self.most_peers
        self.opened.append(key)
        self.fault_text = ""

    def use(self, on_host, ns_per_byte, latency_ns):
        self.on_host, self.ns_per_byte = on_host, ns_per_byte
        self.link = "pcie" if on_host else "paced" if ns_per_byte and latency_ns else "card"

    def fill(self, pointer, peers, nbytes):
        assert peers <= self.most_peers and nbytes <= self.workspace.nbytes
        raw = np.ctypeslib.ctypes.string_at(pointer, peers * nbytes)
        self.peers[self.on_host] = np.frombuffer(raw, BF16).reshape(peers, -1)
        self.workspace[:] = np.nan

    def fault(self):
        return self.fault_text

    def close(self):
        self.closed = True

    # The handlers. Ordered callbacks play the stream.

    def _ffi_call(self, target, results, input_output_aliases=None):
        handler = getattr(self, target.removeprefix("jax_overlap"))

        def call(*operands, **attributes):
            def run(*arrays):
                return handler(results, *map(np.asarray, arrays), **attributes)

            ordered = jax.sharding.get_abstract_mesh().empty
            return io_callback(run, results, *operands, ordered=ordered)

        return call

    def _dots(self, xs, ws):
        io_callback(lambda: self._advance(len(xs) * DOT_US), None, ordered=True)
        return [jnp.dot(x, w) for x, w in zip(xs, ws, strict=True)]

    def _fp8_dots(self, shape, xs, ws):
        return self._dots(xs, [w.T.astype(xs[0].dtype) for w in ws])

    def _advance(self, us):
        self.clock_us += us

    def _rig_hold(self, result, token):
        return token

    def _rig_start(self, result, token):
        self.clock_us = 0.0
        self.weights_in_burst = []
        return token

    def _rig_stop(self, result, token):
        assert len(set(self.weights_in_burst)) == len(self.weights_in_burst)
        self.clock_us = self.clock_us or 1.0
        return token

    def _rig_transfer(self, result, token, copies, sent):
        assert result.size <= self.most_peers * self.workspace.nbytes
        self._advance(int(copies) * COPY_US[self.link])
        return np.zeros(result.shape, result.dtype)

    def _rig_workspace(self, result, after):
        return self.workspace.view(result.dtype)[: result.size].copy()

    def _fused(self, results, position, *operands, group, tuning, traced, **problem):
        assert position == 0 and group == self.opened[-1]
        self.tuning = collections.Counter(tuning)
        if problem["experts"]:
            self._advance(CALL_US[self.link] + self.tuning["movers"])
            memory = self.workspace, self.peers[self.on_host]
            outputs = bench_double_grouped.call(decode(problem), *memory, operands, traced)
            self.tamper(self, outputs)
            return outputs
        p = decode(problem)
        operands, scales = (operands[: len(p.ks) + p.parts], operands[len(p.ks) + p.parts :])
        self.weights_in_burst.append(operands[-1].tobytes())
        self._advance(CALL_US[self.link] + self.tuning["movers"] + HIDDEN_US * problem["hidden"])
        xs, ws = operands[: len(p.ks)], [w.T if p.transposed else w for w in operands[len(p.ks) :]]
        assert [w.shape for w in ws] == [(k, n) for k in p.ks for n in p.ns]
        assert {each.dtype.name for each in xs} == {p.x_dtype}
        assert {each.dtype.name for each in ws} == {p.w_dtype}
        if p.scaled:
            ws = [
                w * spread(s, w.shape, p.w_scaling, 128)
                for w, s in zip(ws, scales[1:], strict=True)
            ]
        x, w = np.concatenate(xs, -1)[0], np.concatenate(ws, int(len(p.ns) > 1)).astype(np.float64)
        y, *rest = self._compute(p, needs(problem, tuning), x, w, *scales[:1])
        outputs = [out[None] for out in (*np.split(y, np.cumsum(p.ns)[:-1], axis=1), *rest)]
        if p.scaled and p.kind == "all_gather":
            outputs.append(np.ones(results[len(outputs)].shape, np.float32))
        if traced:
            outputs.append(trace().view(np.uint32))
        self.tamper(self, outputs)
        return outputs

    def _gather(self, p, x, w, scale):
        peers = self.peers[self.on_host].view(x.dtype)
        self.workspace.view(x.dtype)[: x.size] = x.ravel()
        shards = [x, *(peer[: x.size].reshape(x.shape) for peer in peers)]
        gathered = np.concatenate(shards, int(p.hidden))
        values = gathered.astype(np.float64)
        if p.scaled:
            staged = [peer[x.size :].view(np.float32).reshape(-1, len(x)) for peer in peers]
            values *= np.concatenate(
                [spread(s, x.shape[::-1], p.x_scaling, 1).T for s in (scale, *staged)]
            )
        y = (values @ w).astype(p.out_dtype)
        return [y, np.full_like(gathered, np.nan) if p.drops_gathered else gathered]

    def _compute(self, p, route, x, w, scale=None):
        if p.kind == "all_gather":
            return self._gather(p, x, w, scale)
        if p.scaled:
            x = (x * spread(scale, x.shape[::-1], p.x_scaling, 1).T).astype(p.out_dtype)
        peers, workspace = self.peers[self.on_host].view(x.dtype), self.workspace.view(x.dtype)
        partial = (x.astype(np.float64) @ w).astype(x.dtype)
        if route.one_hop:
            return [(p.ranks * partial.astype(np.float32)).astype(x.dtype)]
        if route.pushes:
            row = np.arange(p.rows) % -(-p.rows // p.ranks)
            return [((row[:, None] == row) @ partial.astype(np.float32)).astype(x.dtype)]
        index = element_index(*partial.shape, p.owners)
        workspace[index] = partial
        share = p.rows if p.kind == "reduce_scatter" else -(-p.rows // p.ranks)
        own = np.s_[:, : p.n // p.ranks] if p.hidden else np.s_[:share]
        total = partial[own].astype(np.float32)
        for peer in peers:
            total += peer[index[own]].astype(np.float32)
        total = total.astype(x.dtype)
        if p.kind == "reduce_scatter":
            return [total]
        workspace[index[:share]] = total
        rest = [peer[index[r * share : (r + 1) * share]] for r, peer in enumerate(peers, start=1)]
        return [np.concatenate([total, *rest])]


QUICK = ["--rounds", "2", "--pause-ms", "0"]


def bench(*flags):
    """Its status and its rows, for the current folder's shapes.csv."""
    status = cli.main(["bench", "--shapes", "shapes.csv", "--json", "rows.json", *QUICK, *flags])
    return status, json.loads(Path("rows.json").read_text())


def script(name):
    path = Path(__file__).parents[2] / "benchmarks" / f"{name}.py"
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def trace():
    """Two tiles on each of two blocks, a transfer of each kind, and two unwritten rows."""
    events = np.zeros((9, 5), np.uint64)
    events[:7] = [
        [1, 0, 0, 2000, 10000],
        [1, 1, 0, 3000, 11000],
        [1, 0, 9000, 9000, 18000],
        [1, 1, 10000, 12000, 20000],
        [2, 0, 0, 500, 1500],
        [3, 1, 0, 1500, 3000],
        [4, 0, 4000, 20000, 22000],
    ]
    events[:7, 2:] += np.uint64(1_800_000_000_000_000_001)
    return events

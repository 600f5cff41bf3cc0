"""What a case of the number tests works with: a mesh, a fresh group, and checks that record."""

import contextlib
import functools
import math
import os
import zlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType

import jax_overlap
from jax_overlap._base import extension
from jax_overlap._base.compat import jax_backends
from jax_overlap._engines import peer
from jax_overlap._engines.problem import Problem
from op_support import (
    count_calls,
    cuda_text,
    described_calls,
    make_mesh,
    small_integers,
    stand_in_group,
)

# Long enough for the ranks' compilations to drift apart, short enough to survive a deadlock.
TIMEOUT_S = float(os.environ.get("NUMBERS_TIMEOUT_S", "6"))
_MEETING_MS = 60_000
_MOST_FAILURES = 40


class Rig:
    """Checks record a failure and return, so that all ranks keep making the same calls."""

    def __init__(self):
        self.ranks, self.rank = jax.process_count(), jax.process_index()
        self.mesh = make_mesh(AxisType.Auto, tp=self.ranks)
        self.on_cpu = jax.default_backend() == "cpu"
        self.dry = self.on_cpu and "CUDA_DOUBLE" not in os.environ

    def begin(self, name, engine):
        """The engine "host" is the pipelined one, through host memory."""
        self.transport, engine = ("host", "pipelined") if engine == "host" else ("peer", engine)
        self.name, self.engine, self.figures, self.failures = name, engine, {}, []
        self.expected_fault = None
        self.rng = np.random.default_rng(zlib.crc32(name.encode()))

    def meet(self, label):
        jax_backends.key_value_client().wait_at_barrier(f"numbers/{self.name}/{label}", _MEETING_MS)

    @contextlib.contextmanager
    def group(self, workspace_bytes, first_sequence, hosts=1):
        """A group of its own keeps one case's fault from the next."""
        self.meet("open")
        self.hosts = hosts
        if self.dry:
            with stand_in_group(self.mesh, workspace_bytes=workspace_bytes, hosts=hosts):
                yield
            return
        native = extension.load()
        numbered = functools.partial(native.Endpoint, first_sequence=first_sequence)
        host = {"JAX_OVERLAP_HOST": f"host-{self.rank * hosts // self.ranks}"}
        with (
            mock.patch.object(native, "Endpoint", side_effect=numbered) as create,
            mock.patch.dict(os.environ, host),
        ):
            group = jax_overlap.initialize(
                self.mesh,
                "tp",
                workspace_bytes=workspace_bytes,
                timeout_s=TIMEOUT_S,
                transport=self.transport,
                on_fault="nan",
            )
        with self.checking_faults(), group:
            self.expect(create.called, f"the calls are not numbered from {first_sequence}")
            self.expect((group._info.link == "host") == (self.transport == "host"), repr(group))
            self.expect(group._info.hosts == hosts, repr(group))
            self.expect(group._info.packets, "the proof of packets failed")
            group._poison()
            self.meet("poisoned")
            yield
            intact = [endpoint.guards_intact() for endpoint in group._endpoints]
            self.expect(intact == [True], f"the guard bytes around the workspace: {intact}")

    def sending(self, lines):
        """Without `lines`, calls that are lowered meanwhile stay off the serving kernel."""
        completed, own = peer.completed, {} if lines else {"lines": -1}
        return mock.patch.object(
            peer, "completed", lambda knobs, link: completed(own | dict(knobs), link)
        )

    @contextlib.contextmanager
    def checking_faults(self):
        """A case may set `expected_fault` to a part of the message that its group ends with."""
        try:
            yield
        except jax_overlap.PeerError as error:
            if not self.expected_fault or self.expected_fault not in str(error):
                raise
        else:
            self.expect(not self.expected_fault, f"no fault said {self.expected_fault!r}")

    def integers(self, shape):
        return small_integers(self.rng, shape)

    def sparse(self, shape, density):
        return self.integers(shape) * (self.rng.random(shape, np.float32) < density)

    def normal(self, shape):
        values = self.rng.standard_normal(shape, np.float32)
        return values.astype(jnp.bfloat16).astype(np.float32)

    def expect(self, condition, message):
        if not condition and len(self.failures) < _MOST_FAILURES:
            self.failures.append(message)

    def compile(self, fn, *args, calls, options=None):
        """Compiles `fn`, which must hold `calls` of our custom calls, or a number in that range."""
        lowered = jax.jit(fn).lower(*args)
        # Or XLA:CPU keeps in float32 the partial products that a GPU rounds and sends.
        rounding = {"xla_allow_excess_precision": False} if self.on_cpu else {}
        compiled = lowered.compile(rounding | (options or {}))
        found = count_calls(self.text(compiled, fn, *args))
        if isinstance(calls, range):  # Each portion counts.
            described = described_calls(cuda_text(fn, *args) if self.dry else lowered.as_text())
            more = sum(Problem.from_attributes(call).launches - 1 for _, call, _ in described)
            self.count("further_portions", more)
            found += more
        allowed = calls if isinstance(calls, range) else [calls]
        self.expect(found in allowed, f"the program holds {found} of our calls, not {calls}")
        self.count("calls_compiled", found)
        if calls and self.engine == "pipelined":
            forms = set(pipelined_forms(cuda_text(fn, *args) if self.dry else lowered.as_text()))
            self.expect(forms, "the program holds no call of the pipelined engine")
            self.figures["forms"] = sorted({*self.figures.get("forms", ()), *forms})
        return compiled

    def expect_forms(self, *forms):
        """The pipelined engine's calls so far took each of `forms`; see `pipelined_forms`."""
        found = " ".join(self.figures.get("forms", ()))
        missing = [form for form in forms if form not in found]
        self.expect(self.engine != "pipelined" or not missing, f"no call took {missing}")

    def text(self, compiled, fn, *args):
        return cuda_text(fn, *args) if self.dry else compiled.as_text()

    def count(self, figure, amount):
        self.figures[figure] = self.figures.get(figure, 0) + amount

    def expect_exact(self, label, found, expected, most=256, may_be_zero=False):
        """Compares this rank's part of each array with the same part of a global reference."""
        assert all(map(np.any, jax.tree.leaves(expected))), f"{label}: the data is all zero"
        for path, ours, theirs in local_parts(found, expected):
            largest = np.abs(theirs).max()
            assert (largest > 0 or may_be_zero) and largest <= most, (
                f"{label}{path}: the data proves nothing"
            )
            wrong = np.argwhere(ours != theirs)
            self.count("values_checked", ours.size)
            if len(wrong):
                first = tuple(wrong[0].tolist())
                self.expect(
                    False,
                    f"{label}{path}: {len(wrong)} of {ours.shape} wrong ({np.isnan(ours).sum()} "
                    f"NaN, {(ours[ours != theirs] == 0).sum()} zero), from {wrong.min(0).tolist()} "
                    f"to {wrong.max(0).tolist()}; {first} is {ours[first]}, not {theirs[first]}",
                )


def pipelined_forms(text):
    """The form of each pipelined call in StableHLO, such as "all_gather/by_shard"."""
    for engine, problem, tuning in described_calls(text):
        if engine != "pipelined":
            continue
        layout = extension.load().ShardLayout(problem, tuning)
        form = "by_shard" if layout.by_shard else "one_hop" if layout.one_hop else "whole"
        if layout.piece_rows < layout.share:
            form = "in_pieces"
        yield f"{problem['kind']}/{form}"


def local_parts(found, expected):
    """Per array: its path in the tree, this rank's part of it, and that part of `expected`."""
    pairs = zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True)
    for (path, array), reference in pairs:
        assert array.shape == reference.shape, (array.shape, reference.shape)
        (shard,) = array.addressable_shards
        ours = np.asarray(shard.data).astype(np.float32)
        yield jax.tree_util.keystr(path), ours, reference[shard.index]


def relative_errors(found, expected):
    """Per array: its path, and the root mean square of its error over that of its values."""
    return {
        path: math.sqrt(np.square(ours - theirs).sum() / np.square(theirs).sum())
        for path, ours, theirs in local_parts(found, expected)
    }

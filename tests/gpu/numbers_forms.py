"""Number cases for the hidden-dimension forms, float32 results and dropped gathers.

None needs a collective of XLA's, so a reduce-scatter of tokens has no bias where it has gradients.
"""

import dataclasses

from gpu.numbers_cases import (
    BF16,
    F16,
    Batch,
    case,
    describe,
    forward,
    kinds,
    matrix,
    tangent,
    transposed,
)
from op_support import COLLECTIVES, Layer, cuda_text, described_calls, with_gradients

RANKS = (2, 3, 4, 8)
# bfloat16 holds this number, and few of its multiples.
ODD = 129


def hidden(collective, rows, k, *ns, bias=False):
    """A gather's `k` and a reduce-scatter's `n` are one rank's share."""
    return dataclasses.replace(matrix(collective, rows, k, *ns, bias=bias), axis=1)


def widened(layer):
    return dataclasses.replace(layer, widens=True)


class Steps:
    """Results and gradients of several layers, in one program."""

    def __init__(self, rig, layers):
        self.rig, self.layers = rig, layers
        steps = [with_gradients(layer.function(rig.mesh, engine=rig.engine)) for layer in layers]
        self.program = lambda arrays: [step(*a) for step, a in zip(steps, arrays, strict=True)]
        calls = sum(1 if layer.collective == "all_reduce" else 2 for layer in layers)
        self.compiled = rig.compile(self.program, self.draw()[1], calls=calls)

    def draw(self, scale=1):
        """Fresh arrays on the host and on the device, with x times `scale`."""
        mesh, host = self.rig.mesh, []
        for layer in self.layers:
            (x, *parameters), dys = layer.arrays(mesh, self.rig.integers)
            host.append(((scale * x, *parameters), dys))
        return host, [layer.place(mesh, a) for layer, a in zip(self.layers, host, strict=True)]

    def run(self):
        host, placed = self.draw()
        for layer, arrays, found in zip(self.layers, host, self.compiled(placed), strict=True):
            self.rig.expect_exact(describe(layer), found, layer.reference(*arrays))


@case(*RANKS, pipelined=RANKS, host=(3,))
def hidden_gradients(rig):
    """Each form forward, and as the other's dx. Shares lie on and off strips and slices."""
    layers = [
        hidden("all_gather", 5, 8, 24),
        hidden("all_gather", 259, 72, 264, 8, 72, bias=True),
        hidden("all_gather", 520, 328, 40),
        hidden("all_gather", 256, 256, 256),
        hidden("reduce_scatter", 2, 40, 8, bias=True),
        hidden("reduce_scatter", 129, 136, 200, bias=True),
        hidden("reduce_scatter", 1030, 72, 328),
        hidden("reduce_scatter", 256, 128, 256),
    ]
    Steps(rig, layers).run()
    rig.expect_forms(*(f"{c}/{form}" for c in COLLECTIVES[:2] for form in ("whole", "by_shard")))


@case(*RANKS, pipelined=RANKS)
def hidden_options(rig):
    """Forward only, so each gather drops its gathered x."""
    checks = []
    for collective in COLLECTIVES[:2]:
        checks += [
            forward(rig, hidden(collective, 1, 72, 72, bias=True)),
            forward(rig, hidden(collective, 127, 64, 64, bias=True), F16),
            forward(rig, Layer(collective, (37, 3, 5), 3, (2, 20), ((3, 24),))),
            transposed(rig, hidden(collective, 2056, 40, 136, bias=True), BF16),
        ]
    checks.append(transposed(rig, hidden("all_gather", 130, 136, 264, 8, 72, 128, bias=True), F16))
    checks.append(tangent(rig, hidden("reduce_scatter", 515, 40, 72)))
    Batch(rig, checks).run()


@case(*RANKS, pipelined=RANKS)
def float32_results(rig):
    """With gradients on small integers, then on results that bfloat16 cannot hold."""
    layers = [*kinds(rig, bias=False), matrix("all_gather", 130, 72, 264, 8, bias=True)]
    for collective in COLLECTIVES[:2]:
        layers += [hidden(collective, 19, 40, 24, bias=True), hidden(collective, 520, 72, 104)]
    steps = Steps(rig, [widened(layer) for layer in layers])
    steps.run()
    host, placed = steps.draw(ODD)
    for layer, (inputs, _), (ys, _) in zip(steps.layers, host, steps.compiled(placed), strict=True):
        rig.expect_exact(f"large {describe(layer)}", ys, layer.results(inputs), most=1 << 24)

    layers = [*kinds(rig, bias=False)[:4], hidden("reduce_scatter", 130, 72, 40)]
    checks = [transposed(rig, widened(layer), F16) for layer in layers]
    Batch(rig, [*checks, tangent(rig, widened(layers[1]))]).run()
    rig.expect_forms("whole", "by_shard", "all_reduce/one_hop")


@case(*RANKS, pipelined=(2, 3))
def dropped_gathers(rig):
    """The same gathers with their gathered x dropped, and kept for dw."""
    layers = [matrix("all_gather", rows, 264, 72) for rows in (1, 129, 256)]
    layers += [Layer("all_gather", (3, 50), 1, (72,), ((136,), (8,)), bias=False)]
    dropping, keeping = Batch(rig, [forward(rig, layer) for layer in layers]), Steps(rig, layers)

    def results(arrays):
        return [ys for ys, _ in keeping.program(arrays)]

    for program, expected in (results, True), (keeping.program, False):
        calls = described_calls(cuda_text(program, keeping.draw()[1]))
        flags = {p["drops_gathered"] for _, p, _ in calls if p["kind"] == "all_gather"}
        rig.expect(flags == {expected}, f"drops_gathered is {flags}, not {expected}")
    for each in (dropping, keeping, dropping):
        each.run()


@case(2, pipelined=(2,))
def float16_gradients_of_float32_results(rig):
    """dy is below float16's range, and the gradients are inside it.

    The backward call is in float32, and has enough rows for `auto` to take the pipelined engine.
    """
    for collective in COLLECTIVES[:2]:
        layer = widened(matrix(collective, 256, 40, 72))
        (x, (w,), _), (dy,) = layer.arrays(rig.mesh, rig.integers)
        arrays = (2.0**14 * x, (2.0**14 * w,), None), (2.0**-30 * dy,)
        placed = layer.place(rig.mesh, arrays, F16)
        step = with_gradients(layer.function(rig.mesh, engine=rig.engine))
        found = rig.compile(step, *placed, calls=2)(*placed)
        rig.expect_exact(describe(layer), found, layer.reference(*arrays), most=2.0**34)

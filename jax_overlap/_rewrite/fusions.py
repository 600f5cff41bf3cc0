"""What XLA would fuse into a matmul of its own, and must run apart beside a call of ours."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from jax_overlap._engines import cost
from jax_overlap._hlo.graph import ELEMENTWISE, Node
from jax_overlap._rewrite import durations
from jax_overlap._rewrite.products import Product

_VIEWS = ("reshape", "transpose")
_PROLOGUE = {*ELEMENTWISE, *_VIEWS, "concatenate", "slice", "broadcast", "pad"}
_PROLOGUE |= {"exponential", "tanh", "select", "logistic", "bitcast-convert"}
# cuBLASLt adds a bias or a matrix, and applies ReLU or the tanh form of GELU.
_EPILOGUE = {"add", "multiply", "maximum", "tanh", "convert", "reshape"}
_FUSES_ANYTHING = {*_PROLOGUE, "reduce", "compare", "abs", "rsqrt", "erf", "dynamic-update-slice"}
_USUAL_EFFICIENCY, _BEST_EFFICIENCY = 0.75, 0.9
"""Of a matmul that computes its operands, over cuBLAS's arithmetic rate."""


def prologue_ns(
    dot: Node, operands: Sequence[Node], rates: cost.Rates, efficiency: float = _USUAL_EFFICIENCY
) -> float:
    """What the step loses if these operands of `dot` are written out, and not computed within it.

    XLA takes the faster of the two. It is the first for a large matmul, so nothing is lost there.
    """
    passes, touched = 0.0, sum(node.shape.size_bytes for node in (dot, *dot.operands))
    for operand in operands:
        made, _ = operand.origin()
        computed = made.opcode in _PROLOGUE or made.stack_order
        if computed and all(user is dot for _, user, _ in made.uses()):
            read = sum(source.shape.size_bytes for source in _sources(made))
            passes += cost.kernel_ns(0, read + made.shape.size_bytes, rates)
            touched += read - made.shape.size_bytes
    fused = cost.kernel_ns(durations.dot_flops(dot) / efficiency, touched, rates)
    return max(passes + durations.of_dot(dot, rates) - fused, 0) if passes else 0.0


def may_stay_narrow(dot: Node, weight: Node, rates: cost.Rates) -> bool:
    """Whether XLA may read `weight` in fewer bits than a call of ours needs it in."""
    stored = max(_sources(weight.origin()[0]), key=lambda source: source.shape.size_bytes)
    narrower = stored.shape.itemsize < weight.shape.itemsize
    return narrower and prologue_ns(dot, [weight], rates, _BEST_EFFICIENCY) > 0


def unfused_bytes(products: Sequence[Product], rates: cost.Rates) -> int:
    """Of the weights that XLA may compute within its matmuls, and our call needs written out."""
    fused = (p for p in products if prologue_ns(p.dot, [p.w.node], rates, _BEST_EFFICIENCY))
    return sum(p.w.node.shape.size_bytes for p in fused)


def _sources(made: Node) -> Collection[Node]:
    """The arrays that a fusion would read to compute `made`."""
    seen, pending, found = {made}, [made], []
    while pending:
        node = pending.pop()
        if node.opcode not in _PROLOGUE or node.opcode == "slice":
            found.append(node)
        else:
            pending += (operand for operand in node.operands if operand not in seen)
            seen.update(node.operands)
    return found


def epilogue_ns(result: Node, rates: cost.Rates) -> float:
    """The pass over a matmul's `result` that cuBLASLt would have spared, if there is one."""
    steps, pending = dict.fromkeys([result]), [result]
    while pending:
        for user in pending.pop().users:
            if user.opcode in _EPILOGUE:
                pending += [user] * (user not in steps)
                steps[user] = None
            elif user.opcode in _FUSES_ANYTHING and user.opcode not in _VIEWS:
                return 0.0  # XLA makes a pass anyway.
    work = [node for node in steps if node is not result and node.opcode != "reshape"]
    arrays = (
        node
        for node in work
        for operand in node.operands
        if operand not in steps and operand.origin()[0].opcode != "broadcast"
    )
    if not work or any(node.opcode != "add" for node in arrays):
        return 0.0
    return cost.kernel_ns(0, 2 * result.shape.size_bytes, rates)

"""About how long an instruction keeps the GPU busy, by its arithmetic or by its bytes."""

from __future__ import annotations

import json
import math

from jax_overlap._engines import cost
from jax_overlap._engines.peer import LATENCY, ON_LINK
from jax_overlap._hlo.graph import Node
from jax_overlap._hlo.instruction import Shape
from jax_overlap._hlo.module import Module

_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_FREE |= {"after-all", "add-dependency", "partition-id", "replica-id"}
_BLAS, _ATTENTION = "__cublas$", "__cudnn$fmha"
_ATTENTION_EFFICIENCY = 0.6


def of_dot(dot: Node, rates: cost.Rates) -> float:
    touched = sum(node.shape.size_bytes for node in (dot, *dot.operands))
    return cost.kernel_ns(dot_flops(dot), touched, rates)


def dot_flops(dot: Node) -> float:
    """Those of 16 bits that take as long."""
    x, contracted = dot.operands[0], dot.contracted[0]
    return math.prod(dot.dims) * math.prod(x.dims[axis] for axis in contracted) * x.shape.itemsize


def of_scheduled(node: Node, module: Module, rates: cost.Rates) -> float:
    """For an instruction of a compiled program that is no collective, loop or call."""
    if node.opcode in _FREE:
        return 0.0
    if (stated := node.attributes.get(LATENCY, "")).isdigit():
        return float(stated)
    if node.opcode != "fusion":
        touched = sum(operand.shape.size_bytes for operand in node.operands) + _result_bytes(node)
        return cost.kernel_ns(_flops(node), touched, rates)
    inner = module.graph(node.called[0])
    if calls := [each for each in inner.nodes if each.opcode == "custom-call"]:
        return sum(of_scheduled(call, module, rates) for call in calls)
    touched = sum(_read_bytes(each) for each in inner.nodes if each.opcode == "parameter")
    touched += _written_bytes(*inner.caller.operands)
    return cost.kernel_ns(sum(map(_flops, inner.nodes)), touched, rates)


def on_link(node: Node, module: Module) -> int:
    """For how long such an instruction uses the link, if it is a call of ours or holds one."""
    inner = module.graph(node.called[0]).nodes if node.opcode == "fusion" else [node]
    calls = (each for each in inner if each.opcode == "custom-call")  # JAX marks their results too.
    return sum(int(call.attributes.get(ON_LINK, 0)) for call in calls)


def multiplies(node: Node, module: Module) -> bool:
    """Whether an instruction of a compiled program is a matmul or attention, or holds one."""
    if node.opcode == "fusion":
        inner = module.graph(node.called[0]).nodes
        return any(multiplies(each, module) for each in inner)
    return LATENCY in node.attributes or _flops(node) > 0


def _flops(node: Node) -> float:
    if node.opcode == "dot":
        return dot_flops(node)
    if node.target.startswith(_BLAS):
        numbers = json.loads(node.config).get("gemm_backend_config", {})
        axes = numbers.get("dot_dimension_numbers", {}).get("lhs_contracting_dimensions", ())
        x, result = node.operands[0], Shape.leaves(node.proto.shape)[0]
        return math.prod(result.dims) * math.prod(x.dims[int(a)] for a in axes) * x.shape.itemsize
    if node.target.startswith(_ATTENTION):
        config = json.loads(node.config).get("cudnn_fmha_backend_config", {})
        *_, keys = config.get("intermediate_tensor_shape", {}).get("dimensions", [0])
        passes = 2.5 if "Backward" in node.target else 1
        share = 0.5 if "CAUSAL" in config.get("mask_type", "") else 1
        flops = 4 * math.prod(node.operands[0].dims) * int(keys) * passes * share
        return flops / _ATTENTION_EFFICIENCY
    return 0.0


def _result_bytes(node: Node) -> int:
    """Without a library's scratch, which is bytes."""
    leaves = Shape.leaves(node.proto.shape)
    return sum(leaf.size_bytes for leaf in leaves if leaf.dtype not in ("int8", "uint8"))


def _read_bytes(node: Node) -> int:
    """A fusion reads only its slices of a stack, and nothing of one that it updates in place."""
    read = 0
    for user in node.users:
        if user.opcode == "bitcast":
            read += _read_bytes(user)
        elif user.opcode in ("slice", "dynamic-slice", "gather"):
            read += user.shape.size_bytes
        elif user.opcode != "dynamic-update-slice" or user.operands[0] is not node:
            read += node.shape.size_bytes
    return min(read, node.shape.size_bytes)


def _written_bytes(root: Node) -> int:
    if root.opcode in ("tuple", "bitcast"):
        return sum(map(_written_bytes, root.operands))
    return (root.operands[1] if root.opcode == "dynamic-update-slice" else root).shape.size_bytes

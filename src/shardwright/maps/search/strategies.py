"""Lists each operator's sharding strategies on one mesh axis: those whose forward pass needs no communication.

A tensor's state on the axis is the dim that is sharded, or WHOLE (replicated), PARTIAL (a partial sum) or SHARED.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from shardwright.maps import operators
from shardwright.maps.search.graph import Node

WHOLE, PARTIAL = "R", "P"
SHARED = "G"  # replicated, with a gradient that is a partial sum
State = int | str


@dataclass(frozen=True)
class Strategy:
    """One way to run an operator on a mesh axis: the states that it needs of its inputs, and its output's state."""

    needs: dict[Node, State]  # any other input is replicated
    makes: State


LOCAL = {"linear", "embedding", "layer_norm", "scaled_dot_product_attention", "dropout"}
VIEWS = operators.RESHAPES | operators.REORDERS | operators.CUTS
VIEWS |= {"expand", "item", "alias", "detach", "to", "dropout", "contiguous"}


def is_known(node: Node) -> bool:
    """Whether the operator has a sharding rule. Any other runs on gathered tensors."""
    if node.kind == "item":
        return is_known(node.inputs[0])
    return node.kind in operators.PROPAGATED | LOCAL | {"enter", "leave"}


def flops(node: Node) -> float:
    """Returns the forward FLOPs of a matmul or of attention, and 0 for any other operator."""
    if node.kind in ("linear", "matmul", "bmm"):
        return 2.0 * math.prod(node.shape) * node.inputs[0].shape[-1]
    if node.kind == "scaled_dot_product_attention":
        return (2.0 if node.args.get("is_causal") else 4.0) * math.prod(node.shape) * node.args["key"].shape[-2]
    return 0.0


def _aligned(x: Node, out: tuple[int, ...], dim: int) -> State:
    own = dim - len(out) + len(x.shape)
    return own if own >= 0 and x.shape[own] == out[dim] else SHARED


def of(node: Node) -> Iterator[Strategy]:
    """Yields a node's strategies, starting with the fully replicated one."""
    kind, args, out = node.kind, node.args, node.shape
    dims = range(len(out))
    yield Strategy({}, WHOLE)
    if kind in ("enter", "leave"):
        yield from (Strategy({}, state) for state in dims)
        if kind == "enter":
            yield Strategy({}, SHARED)
        return
    x = node.inputs[0]
    if kind == "linear":
        x, weight, rows = args["input"], args["weight"], int(args.get("transposed", False))
        if len(weight.shape) == 2:
            yield from (Strategy(dict.fromkeys(node.inputs, SHARED) | {x: dim}, dim) for dim in dims[:-1])
            yield Strategy({x: dims[-1], weight: 1 - rows}, PARTIAL)
            yield Strategy({**dict.fromkeys(node.inputs, 0), x: SHARED, weight: rows}, dims[-1])
    elif kind == "embedding":
        yield from (Strategy({args["indices"]: dim, args["weight"]: SHARED}, dim) for dim in dims[:-1])
        yield from (Strategy({args["weight"]: 0}, PARTIAL), Strategy({args["weight"]: 1}, dims[-1]))
    elif kind == "layer_norm":
        leading = dims[: -len(args["normalized_shape"])]
        yield from (Strategy(dict.fromkeys(node.inputs, SHARED) | {x: dim}, dim) for dim in leading)
    elif kind == "scaled_dot_product_attention":
        for dim in dims[:-2]:
            mask = {m: _aligned(m, out, dim) for m in [args.get("attn_mask")] if m}
            yield Strategy(mask | {args[name]: dim for name in ("query", "key", "value")}, dim)
    elif kind in ("matmul", "bmm"):
        if len(node.inputs) == 2 and all(len(y.shape) == len(out) for y in node.inputs):
            yield from (
                Strategy(dict.fromkeys(node.inputs, d), d) for d in dims[:-2] if x.shape[d] == node.inputs[1].shape[d]
            )
    elif kind in operators.POINTWISE or kind in ("expand", "dropout", "item"):
        yield from (Strategy({y: _aligned(y, out, dim) for y in node.inputs}, dim) for dim in dims)
    elif kind in operators.RESHAPES:
        # A dim survives where it is the outermost of those that it is cut into or joined with.
        starts = {math.prod(x.shape[:dim]): dim for dim, size in enumerate(x.shape) if size > 1}
        yield from (
            Strategy({x: starts[math.prod(out[:d])]}, d) for d in dims if out[d] > 1 and math.prod(out[:d]) in starts
        )
    elif kind in operators.REORDERS:
        order = [dim % len(out) for dim in args.get("dims", dims)]
        if kind != "permute":
            a, b = args.get("dim0", 0), args.get("dim1", -1)
            order[a], order[b] = order[b], order[a]
        yield from (Strategy({x: order[dim]}, dim) for dim in dims)
    else:
        given = args.get("dim", None if kind in ("sum", "mean") else 0)
        along = (
            range(len(x.shape))
            if given in (None, [])
            else {d % len(x.shape) for d in (given if isinstance(given, list) else [given])}
        )
        kept = [dim for dim in range(len(x.shape)) if dim not in along]
        if kind == "slice" and out == x.shape:
            kept = list(dims)
        for index, dim in enumerate(kept):
            yield Strategy(dict.fromkeys(node.inputs, dim), dim if len(out) == len(x.shape) else index)

"""`flex_attention` in other operators: as ordinary attention, where it only adds to the scores."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ortbridge import torch_internals
from ortbridge.ops.layouts import copy_in_order
from ortbridge.torch_internals import interpreting, retracing

_SUMS = (operator.add, torch.add, "add", torch.ops.aten.add.Tensor)
_DIFFERENCES = (operator.sub, torch.sub, "sub", torch.ops.aten.sub.Tensor)


def calls_in(graph: Graph) -> list[Node]:
    return [n for n in graph.nodes if str(n.target) == "flex_attention" and n.op == "call_function"]


def rewrite(module: GraphModule) -> None:
    calls = calls_in(module.graph)
    for node in calls:
        given: Any = node.args
        query, key, value, modify, block_mask, scale, _, score_inputs, mask_inputs = given
        statistics = any(user.args[1] != 0 and user.users for user in node.users)
        operands = query, key, value, scale, (modify, score_inputs), (block_mask[-1], mask_inputs)
        node.target, node.args = attend, (*operands, statistics)
    if calls:
        module.recompile()


def _only_adds(modify: GraphModule) -> bool:
    """Whether it gives the score plus something that does not depend on the score."""
    step = modify.graph.find_nodes(op="placeholder")[0]
    while len(step.users) == 1:
        (user,) = step.users
        if user.op == "output":
            return True
        is_added = user.target in _SUMS or (user.target in _DIFFERENCES and user.args[0] is step)
        if not is_added or user.kwargs or user.args.count(step) != 1:
            return False
        step = user
    return False


def _at_each_place(
    function: tuple[GraphModule, Sequence[Any]], sizes: Sequence[Any], *score: Tensor
) -> Tensor:
    """The result has size 1 along an axis whose index the function does not read."""
    module, inputs = function
    indices = module.graph.find_nodes(op="placeholder")[len(score) : len(score) + 4]
    is_full = bool(score) and score[0].ndim > 0
    places = [
        torch.arange(size if index.users or is_full else 1, device="cpu")
        for index, size in zip(indices, sizes, strict=True)
    ]

    def mapped(*given: Tensor) -> Any:
        result = interpreting.interpreted(module, [*given, *inputs])
        return result[0] if isinstance(result, list | tuple) else result

    for axis in reversed(range(4)):
        along = [0 if is_full else None] * len(score) + [0 if i == axis else None for i in range(4)]
        mapped = torch.vmap(mapped, tuple(along))
    with retracing.indexing_by_scalar_tensors():
        return mapped(*score, *places)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    modify: Any,
    mask: Any,
    statistics: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Also gives each row's logsumexp and largest score, in base 2, if `statistics` asks."""
    sizes = (*query.shape[:3], key.shape[2])
    wide = torch.promote_types(query.dtype, torch.float32)
    key, value = (x.expand(query.shape[0], -1, -1, -1) for x in (key, value))
    seen = _at_each_place(mask, sizes)
    if not statistics and _only_adds(modify[0]):
        bias = _at_each_place(modify, sizes, query.new_zeros((), dtype=wide))
        bias = torch.where(seen, bias.to(wide), -math.inf)
        found = F.scaled_dot_product_attention(
            query.to(wide), key.to(wide), value.to(wide), bias, scale=scale, enable_gqa=True
        )
        return _in_order_of(query, found), None, None
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = _at_each_place(modify, sizes, query.to(wide) @ key.to(wide).mT * scale)
    scores = torch.where(seen, scores, -math.inf)
    found = torch.ops.aten._safe_softmax(scores, -1).to(query.dtype) @ value
    totals = scores.logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)
    return _in_order_of(query, found), *totals


def _in_order_of(query: Tensor, result: Tensor) -> Tensor:
    """As PyTorch lays it out."""
    return copy_in_order(result.to(query.dtype), torch_internals.traced_dim_order(query))

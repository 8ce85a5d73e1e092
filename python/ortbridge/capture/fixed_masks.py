"""Takes from attention a mask that hides nothing, or just what `is_causal` hides.

A model that is traced cannot see that it was given no padding, and builds its mask from `arange`.
PyTorch's kernels on a GPU then read that mask, and cannot skip what it hides. If the mask depends
on no input, it is worked out once, here, in Dynamo's graph.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from ortbridge import torch_internals

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


class _Varies(Exception):
    pass


class _OnlyRepeatable(torch_internals.TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        if op.namespace != "aten" or is_random or "empty" in op.name():
            raise _Varies
        return op(*args, **(kwargs or {}))


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def _sources(mask: Node) -> list[Node] | None:
    """The nodes that make it, in order, if they are integers and flags that nothing writes."""
    assigned = mask.graph.find_nodes(op="call_function", target=operator.setitem)
    targets = [x for node in assigned if torch.is_tensor(x := _example(node.args[0]))]
    found, pending = set(), [mask]
    while pending:
        node = pending.pop()
        x = _example(node)
        if node in found:
            continue
        if node.op not in ("call_function", "call_method") or not torch.is_tensor(x):
            return None
        if x.is_floating_point() or x.is_complex() or torch_internals.may_be_written(x, targets):
            return None
        found.add(node)
        pending += node.all_input_nodes
    return sorted(found)


def _kind(mask: Node, lengths: tuple[Any, Any]) -> str | None:
    """Either "open" or "causal", if the mask is one of these."""
    sources = _sources(mask) if all(isinstance(length, int) for length in lengths) else None
    if sources is None:
        return None
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in sources:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[mask])
    with torch_internals.real_tensors():
        try:
            with _OnlyRepeatable():
                flags = torch.fx.Interpreter(torch.nn.Module(), graph=graph).run()
        except _Varies:
            return None
        if flags.all():
            return "open"
        causal = torch.ones(lengths, dtype=torch.bool, device=flags.device).tril()
        return "causal" if (flags == causal).all() else None


def drop_fixed_masks(graph: Graph) -> bool:
    """Rewrites a graph of Dynamo's, and says whether it changed."""
    kinds: dict[Any, str | None] = {}
    attention = torch.nn.functional.scaled_dot_product_attention
    for call in graph.find_nodes(op="call_function", target=attention):
        given = dict(zip(_PARAMETERS, call.args, strict=False)) | call.kwargs
        mask, query, key = (given.get(name) for name in ("attn_mask", "query", "key"))
        if any(_example(x) is None for x in (mask, query, key)) or given.get("is_causal"):
            continue
        lengths = (_example(query).shape[-2], _example(key).shape[-2])
        use = (mask, str(lengths))
        if use not in kinds:
            kinds[use] = _kind(mask, lengths)
        if kinds[use] is not None:
            given |= {"attn_mask": None, "is_causal": kinds[use] == "causal"}
            call.args = tuple(given.pop(name) for name in _PARAMETERS[:3])
            call.kwargs = given
    return any(kinds.values())

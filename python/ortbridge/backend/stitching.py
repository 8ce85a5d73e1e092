"""Joins programs and the operators that PyTorch runs into one callable."""

import functools
import operator
from collections.abc import Callable, Collection
from typing import Any

import torch

from ortbridge import _core, torch_internals
from ortbridge.capture.fx_import import FxImport
from ortbridge.torch_internals import BoxedCall


def stitch(
    imported: FxImport, plan: _core.Plan, compile_partition: Callable[[_core.Partition], BoxedCall]
) -> BoxedCall:
    source = imported.module
    graph = torch.fx.Graph()
    placeholders = source.graph.find_nodes(op="placeholder")
    # Generated code drops a variable after its last use, but the caller would hold on to arguments.
    given = graph.placeholder("arguments")
    copies = {node: graph.call_method("pop", (given,)) for node in reversed(placeholders)}
    from_partitions: dict[int, torch.fx.Node] = {}

    def copy_of(node: torch.fx.Node) -> torch.fx.Node:
        if node not in copies:
            value = imported.values.get(node)
            if value in from_partitions:
                copies[node] = from_partitions[value]
                if isinstance(node.meta.get("val"), torch.SymBool):
                    copies[node] = graph.call_function(operator.truth, (copies[node],))
            else:
                copies[node] = graph.node_copy(node, copy_of)
        return copies[node]

    def argument(value: int) -> torch.fx.Node:
        if value in from_partitions:
            return from_partitions[value]
        node, index = imported.origins[value]
        copy = copy_of(node)
        if index is not None:
            copy = graph.call_function(operator.getitem, (copy, index))
        if value in imported.floats:
            keywords: dict[str, Any] = {"dtype": torch.float64, "device": imported.device}
            copy = graph.call_function(torch.scalar_tensor, (copy,), keywords)
        return copy

    for step in plan.steps:
        if isinstance(step, int):
            copy_of(imported.nodes[step])
            continue
        arguments = graph.call_function(list, (tuple(map(argument, step.inputs)),))
        results = graph.call_function(_as_function(compile_partition(step)), (arguments,))
        for index, value in enumerate(step.outputs):
            from_partitions[value] = graph.call_function(operator.getitem, (results, index))
    graph.output(torch.fx.map_arg(list(imported.outputs), copy_of))
    # A bound method could not be marked as boxed.
    return functools.partial(torch.fx.GraphModule(source, graph).forward)


def _as_function(call: BoxedCall) -> Callable[..., Any]:
    def ortbridge_partition(arguments: list[Any]) -> Any:
        return call(arguments)

    return ortbridge_partition


def traced_orders(graph: torch.fx.Graph, names: Collection[str]) -> dict[int, list[int]]:
    """By their place, the memory order that the named inputs were traced with."""
    return {
        place: torch_internals.traced_dim_order(node.meta["val"])
        for place, node in enumerate(graph.find_nodes(op="placeholder"))
        if node.name in names
    }


def with_orders(call: BoxedCall, orders: dict[int, list[int]]) -> BoxedCall:
    """Copies the inputs at those places to those memory orders."""
    if not orders:
        return call

    def laid_out(arguments: list[Any]) -> Any:
        for place, order in orders.items():
            back = sorted(range(len(order)), key=order.__getitem__)
            arguments[place] = arguments[place].permute(order).contiguous().permute(back)
        return call(arguments)

    return laid_out

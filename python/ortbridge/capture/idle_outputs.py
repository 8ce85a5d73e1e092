"""An output that the loss ignores sends nothing back, as in eager.

AOTAutograd would send zeros. Those give an idle head a gradient, which weight decay acts on, and
become NaN where a slope is infinite. So each set of idle outputs gets a backward graph of its own.
"""

import copy
import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ortbridge import torch_internals
from ortbridge.capture.separate_outputs import SeparateOutputs
from ortbridge.torch_internals import BoxedCall, gradients

aten = torch.ops.aten
_READS_NO_VALUE = re.compile(r"aten\.(new_(?!zeros)|(?!zeros)\w+_like\.|sym_)")


@dataclasses.dataclass(frozen=True)
class Shape:
    """All that a call needs to know of a backward graph, once its program is there."""

    # Of the outputs' gradients among its inputs.
    places: list[int]
    result_count: int
    separate: SeparateOutputs

    @classmethod
    def of(cls, graph: Graph) -> "Shape":
        inputs = graph.find_nodes(op="placeholder")
        places = [place for place, node in enumerate(inputs) if node.name.startswith("tangents_")]
        return cls(places, len(graph.output_node().args[0]), SeparateOutputs(graph, places))  # type: ignore[arg-type]


def without(module: GraphModule, idle: tuple[int, ...]) -> GraphModule:
    if not idle:
        return module
    return torch_internals.lazy_graph_module(module, _pruned(module.graph, idle))


def backward(shape: Shape, build: Callable[[tuple[int, ...]], BoxedCall]) -> BoxedCall:
    """The call takes None for the gradient of an idle output. `build` is told of their places."""
    places, separate = shape.places, shape.separate

    @functools.cache
    def program(idle: tuple[int, ...]) -> BoxedCall:
        if idle and len(idle) == len(places):
            return lambda _: [None] * shape.result_count
        return build(idle)

    def call(arguments: list[Any]) -> Any:
        idle = tuple([place for place in places if arguments[place] is None])
        if len(places) > 1:
            separate.before_backward(arguments, idle)
        for place in reversed(idle):
            del arguments[place]
        return program(idle)(arguments)

    return torch_internals.boxed(call)


def _pruned(whole: Graph, idle_places: tuple[int, ...]) -> Graph:
    """A backward graph is linear in its gradients, so what comes from idle ones alone is zero."""
    graph = copy.deepcopy(whole)
    inputs = graph.find_nodes(op="placeholder")
    idle = {inputs[place] for place in idle_places}
    live = {node for node in inputs if node.name.startswith("tangents_")} - idle
    for node in list(graph.nodes):
        sources = node.all_input_nodes
        missing = [source for source in sources if source in idle]
        if node.op == "output":
            node.args = torch.fx.map_arg(node.args, lambda x: None if x in idle else x)
            continue
        reads_values = not _READS_NO_VALUE.match(str(node.target))
        if reads_values and not live.isdisjoint(sources):
            live.add(node)
        elif reads_values and missing:
            idle.add(node)
            continue
        if missing and (term := _only_term(node, missing[0])):
            node.replace_all_uses_with(term)
            graph.erase_node(node)
            continue
        with graph.inserting_before(node):
            for source in missing:
                node.replace_input_with(source, _zeros(graph, source.meta["val"]))
    for node in reversed(graph.nodes):
        if node in idle or not (node.users or node.is_impure()):
            graph.erase_node(node)
    return graph


def _only_term(node: Node, zero: Node) -> Node | None:
    """What is left of a sum of two gradients."""
    if node.target is not aten.add.Tensor or node.kwargs or len(node.all_input_nodes) != 2:
        return None
    (term,) = (source for source in node.all_input_nodes if source is not zero)
    # As text, since a comparison of symbolic sizes would add a guard.
    layouts = {str((x.dtype, x.shape, x.stride())) for x in (node.meta["val"], term.meta["val"])}
    return term if len(layouts) == 1 else None


def _zeros(graph: Graph, like: Any) -> Node:
    def call(target: Any, *args: Any, **kwargs: Any) -> Node:
        node = graph.call_function(target, args, kwargs)
        with like.fake_mode:
            node.meta["val"] = target(*torch.fx.map_arg(args, lambda x: x.meta["val"]), **kwargs)
        return node

    order = torch_internals.traced_dim_order(like)
    sizes = [gradients.size_in(graph, like.shape[axis]) for axis in order]
    dense = call(aten.full.default, sizes, 0, dtype=like.dtype, device=like.device)
    return call(aten.permute.default, dense, sorted(range(len(order)), key=order.__getitem__))

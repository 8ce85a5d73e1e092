"""Puts a graph's nodes in the place of a node that calls it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Graph, Node, map_arg


def splice(
    call: Node, inner: Graph, operands: Sequence[Any], adjust: Callable[[Node], None]
) -> dict[Node, Any]:
    """The call's readers each take one result. Gives the copy of each inner node."""
    graph = call.graph
    made: dict[Node, Any] = dict(zip(inner.find_nodes(op="placeholder"), operands, strict=True))
    with graph.inserting_before(call):
        for node in inner.nodes:
            if node.op not in ("placeholder", "output"):
                made[node] = graph.node_copy(node, made.__getitem__)
                adjust(made[node])
    results: Any = map_arg(inner.output_node().args[0], made.__getitem__)
    for result in list(call.users):
        result.replace_all_uses_with(results[result.args[1]])
        graph.erase_node(result)
    graph.erase_node(call)
    return made

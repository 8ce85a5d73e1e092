"""Adds what a Python function does to the end of a traced graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ortbridge.torch_internals import pytree, retracing

_OF_ONE_VALUE = ("val", "tensor_meta", "unbacked_bindings", "desc", "example_value")


class Inliner:
    """Each new node has the source line and the marks of an `origin`, in whose place it stands."""

    def __init__(
        self, graph: Graph, module: GraphModule, decompositions: Mapping[Any, Any]
    ) -> None:
        self._graph, self._module, self._decompositions = graph, module, decompositions
        values = pytree.tree_leaves([node.meta.get("val") for node in module.graph.nodes])
        self._mode = next(x.fake_mode for x in values if hasattr(x, "fake_mode"))

    def _marked(self, node: Node, origin: Node, value: Any) -> Node:
        node.meta = {key: x for key, x in origin.meta.items() if key not in _OF_ONE_VALUE}
        node.meta["val"] = value
        return node

    def constant(self, tensor: Tensor) -> Node:
        name = f"ortbridge_constant_{len(vars(self._module))}"
        setattr(self._module, name, tensor)
        node = self._graph.get_attr(name)
        node.meta["val"] = self._mode.from_tensor(tensor, static_shapes=True)
        return node

    def call(self, origin: Node, op: Any, *args: Any) -> Node:
        with retracing.faking(self._mode):
            value = op(*torch.fx.map_arg(args, lambda x: x.meta["val"]))
        return self._marked(self._graph.call_function(op, args), origin, value)

    def copy_like(self, origin: Node, x: Node, like: Tensor) -> Node:
        """A copy that the compiler gives the strides of `like`, if a caller sees it."""
        copy = self._graph.call_function(torch.ops.aten.clone.default, (x,))
        return self._marked(copy, origin, like)

    def trace(self, origin: Node, function: Callable[..., Any], inputs: Sequence[Node]) -> Any:
        """What `function` returns for those inputs, with a node in the place of each tensor."""
        structure: list[Any] = []

        def flat(*given: Any) -> list[Any]:
            results, shape = pytree.tree_flatten(function(*given))
            structure.append(shape)
            return results

        examples = [node.meta["val"] for node in inputs]
        traced = retracing.traced(flat, examples, self._mode, self._decompositions)
        copies = dict(zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in traced.graph.nodes:
            if node.op == "get_attr":
                copies[node] = self.constant(getattr(traced, node.target))
            elif node.op == "call_function":
                copy = self._graph.node_copy(node, copies.__getitem__)
                copies[node] = self._marked(copy, origin, node.meta.get("val"))
        results: Any = torch.fx.map_arg(traced.graph.output_node().args[0], copies.__getitem__)
        return pytree.tree_unflatten(results, structure[0])

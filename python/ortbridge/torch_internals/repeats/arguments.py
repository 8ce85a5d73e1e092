"""The arguments or the result of a call, as Dynamo's variables."""

from collections.abc import Iterator
from typing import Any

import torch

from ortbridge.torch_internals.repeats.likeness import is_plain_tensor, layout_of

Nodes = dict[torch.fx.Node, torch.fx.Node]


def example_of(node: torch.fx.Node) -> Any:
    return node.meta.get("example_value")


def node_of(variable: Any) -> torch.fx.Node | None:
    """If the variable is a plain tensor."""
    from torch._dynamo.variables import TensorVariable

    if type(variable) is TensorVariable and is_plain_tensor(example_of(variable.proxy.node)):
        return variable.proxy.node
    return None


class Arguments:
    """Tuples, lists and dicts are taken apart. What Dynamo has not looked at stays unguarded."""

    def __init__(self, tree: Any) -> None:
        self._outline: list[object] = []
        self.leaves = list(self._take_apart(tree))
        self._layouts = self._current_layouts()

    def _take_apart(self, tree: Any) -> Iterator[Any]:
        from torch._dynamo import variables

        if type(tree) is variables.LazyVariableTracker:
            is_tensor = not tree.is_realized() and issubclass(tree.peek_type(), torch.Tensor)
            tree = tree.realize() if is_tensor else tree.unwrap()
        kind = type(tree)
        if kind in (variables.TupleVariable, variables.ListVariable):
            tree = tree.items
        elif kind is variables.ConstDictVariable and all(
            key.vt.is_python_constant() for key in tree.items
        ):
            tree = {key.vt.as_python_constant(): item for key, item in tree.items.items()}
        if type(tree) not in (tuple, list, dict):
            self._outline.append(None)
            yield tree
            return
        self._outline.append((kind, [*tree] if type(tree) is dict else len(tree)))
        for item in tree.values() if type(tree) is dict else tree:
            yield from self._take_apart(item)

    def _current_layouts(self) -> list[Any]:
        return [node and layout_of(example_of(node)) for node in map(node_of, self.leaves)]

    def keep_their_layouts(self) -> bool:
        return self._layouts == self._current_layouts()

    def nodes_in(self, other: "Arguments") -> Nodes | None:
        """For each tensor here the one in its place there, if tracing cannot tell the two apart."""
        if self._outline != other._outline or self._layouts != other._layouts:
            return None
        nodes: Nodes = {}
        for ours, theirs in zip(self.leaves, other.leaves, strict=True):
            if (node := node_of(ours)) and (like := node_of(theirs)):
                if nodes.setdefault(node, like) is not like:
                    return None
            elif not _is_same(ours, theirs):
                return None
        return nodes if len(set(nodes.values())) == len(nodes) else None


def _is_same(first: Any, second: Any) -> bool:
    from torch._dynamo import variables

    if first is second and type(first) is variables.LazyVariableTracker:
        return not issubclass(
            first.python_type() if first.is_realized() else first.peek_type(), torch.nn.Module
        )
    first, second = first.realize(), second.realize()
    if type(first) is type(second) is variables.ConstantVariable:
        return repr(first.value) == repr(second.value)
    if type(first) is type(second) is variables.SymNodeVariable:
        return bool(first.sym_num.node.expr == second.sym_num.node.expr)
    # An object from before the frame holds none of its tensors but through changes, which we see.
    is_module = isinstance(first, variables.UnspecializedNNModuleVariable)
    return first is second and first.source is not None and not is_module

"""Finds the stretches of Dynamo's graph that are one layer each, and do the same."""

import collections
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from ortbridge.ops.key_value_cache import APPEND
from ortbridge.torch_internals.repeats.arguments import example_of
from ortbridge.torch_internals.repeats.likeness import is_plain_tensor, layout_of

# To trace a layer apart costs as much as this many nodes do.
_FEWEST_SPARED = 24
_MEMBER_OF_LIST = re.compile(r"\.\d+$|\]$")


def described(value: object) -> object:
    """What tracing sees of a tensor or an integer. None for all else."""
    if isinstance(value, torch.SymInt):
        return value.node.expr
    if is_plain_tensor(value):
        return layout_of(value)[1:]  # type: ignore[arg-type]
    return value if type(value) is int else None


class Run:
    """The nodes of one call of the module at `path`."""

    def __init__(self, path: str, nodes: list[Node]) -> None:
        self.path, self.nodes = path, nodes
        own = set(nodes)
        used = (x for node in nodes for x in node.all_input_nodes if x not in own)
        self.inputs = list(dict.fromkeys(used))
        self.outputs = [node for node in nodes if not own.issuperset(node.users)]
        self.slots = [node.args[1] for node in nodes if node.target is APPEND]

    def key(self) -> object:
        """Equal for runs that differ only in their inputs' values and their slots of a cache."""
        given = [described(example_of(node)) for node in self.inputs]
        if None in given or not all(is_plain_tensor(example_of(x)) for x in self.outputs):
            return self
        places = {node: place for place, node in enumerate([*self.inputs, *self.nodes])}
        steps: list[Any] = []
        for node in self.nodes:
            if node.op == "get_attr" or node.meta.get("unbacked_bindings"):
                return self
            args = (node.args[0], *node.args[2:]) if node.target is APPEND else node.args
            # A range stands for a node, as no argument is one.
            text = repr(torch.fx.map_arg((args, node.kwargs), lambda x: range(places[x])))
            steps.append((node.target, text))
        return tuple(given), tuple(steps), tuple(places[node] for node in self.outputs)


def _layer_of(node: Node, depth: int) -> tuple[str, str] | None:
    """The call of a member of a list that holds the node, with `depth` others around it."""
    stack = node.meta.get("nn_module_stack", {}) if node.op not in ("placeholder", "output") else {}
    members = [(call, path) for call, (path, _) in stack.items() if _MEMBER_OF_LIST.search(path)]
    return members[depth] if depth < len(members) else None


def alike(nodes: Sequence[Node], depth: int = 0) -> Iterator[list[Run]]:
    """Groups of runs, each in the graph's order. A layer that has no like is searched for some."""
    groups = collections.defaultdict(list)
    for layer, members in itertools.groupby(nodes, lambda node: _layer_of(node, depth)):
        if layer:
            run = Run(layer[1], list(members))
            groups[run.key()].append(run)
    left: list[Node] = []
    for runs in groups.values():
        if (len(runs) - 1) * len(runs[0].nodes) >= _FEWEST_SPARED and runs[0].outputs:
            yield runs
        else:
            left += (node for run in runs for node in run.nodes)
    if left:
        yield from alike(sorted(left), depth + 1)

"""Lets outputs that share no saved activation each have a backward call, as in eager.

There each operator's node frees only its own activations. Here one node stands for the whole graph,
and autograd frees all that it holds. So what the other outputs still need is kept beside it.
"""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node

from ortbridge.torch_internals import gradients


@dataclasses.dataclass
class _Kept:
    # The outputs that may still send a gradient.
    places: frozenset[int]
    # Of each tensor that those need, by its place.
    versions: dict[int, int]


class SeparateOutputs:
    """`places` are those of the outputs' gradients among the inputs of the backward graph."""

    def __init__(self, graph: Graph, places: Collection[int]) -> None:
        self._graph = graph
        self._places = frozenset(places)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds what was worked out from the graph, and not the graph."""
        found = ("_places", "_saved_places", "_sharers", "_needs")
        return {name: getattr(self, name) for name in found}

    @functools.cached_property
    def _saved_places(self) -> list[int]:
        return list(self._saved.values())

    @functools.cached_property
    def _saved(self) -> dict[Node, int]:
        inputs = enumerate(self._graph.find_nodes(op="placeholder"))
        return {
            node: place
            for place, node in inputs
            if place not in self._places and isinstance(node.meta.get("val"), torch.Tensor)
        }

    @functools.cached_property
    def _uses(self) -> dict[int, dict[Node, set[int]]]:
        """For each gradient, the nodes on its way that read saved tensors, with their places."""
        inputs = self._graph.find_nodes(op="placeholder")
        reached = {inputs[place]: {place} for place in self._places}
        read = {node: {place} for node, place in self._saved.items()}
        uses: dict[int, dict[Node, set[int]]] = {place: {} for place in self._places}
        for node in self._graph.nodes:
            if node.op != "call_function":
                continue
            sources = node.all_input_nodes
            saved = set[int]().union(*(read.get(source, ()) for source in sources))
            by = set[int]().union(*(reached.get(source, ()) for source in sources))
            if not by:
                read[node] = saved
                continue
            reached[node] = by
            for place in by if saved else ():
                uses[place][node] = saved
        return uses

    @functools.cached_property
    def _sharers(self) -> dict[int, set[int]]:
        """For each gradient, those whose way has such a node in common with its own."""
        places: dict[Node, set[int]] = {}
        for place, uses in self._uses.items():
            for node in uses:
                places.setdefault(node, set()).add(place)
        return {
            p: set[int]().union(*map(places.__getitem__, uses)) for p, uses in self._uses.items()
        }

    @functools.cached_property
    def _needs(self) -> dict[int, set[int]]:
        """For each gradient, the places of all saved tensors that its way reads."""
        return {place: set[int]().union(*uses.values()) for place, uses in self._uses.items()}

    def before_backward(self, arguments: list[Any], idle: Collection[int]) -> None:
        node = gradients.running_node()
        kept, is_freed = gradients.take_kept(node)
        if not idle and not is_freed:
            return
        live = self._places.difference(idle)
        if is_freed:
            self._require_usable(kept, live, arguments)
        waiting = kept.places - live if is_freed else idle
        left = frozenset(place for place in waiting if live.isdisjoint(self._sharers[place]))
        if not left or node is None:
            return
        needed = self._needed_by(left)
        tensors = [
            arguments[place].detach() if place in needed else _stand_in(arguments[place])
            for place in self._saved_places
        ]
        versions = {
            p: kept.versions[p] if is_freed else gradients.version_of(arguments[p]) for p in needed
        }
        gradients.keep(node, tensors, _Kept(left, versions))

    def _needed_by(self, places: Collection[int]) -> set[int]:
        return set[int]().union(*(self._needs[place] for place in places))

    def _require_usable(self, kept: _Kept, live: frozenset[int], arguments: list[Any]) -> None:
        if not live <= kept.places:
            raise RuntimeError(
                "ortbridge: Trying to backward through the graph a second time, after its saved "
                "values were freed. Pass retain_graph=True to the first call."
            )
        if any(
            gradients.version_of(arguments[p]) != kept.versions[p] for p in self._needed_by(live)
        ):
            raise RuntimeError(
                "ortbridge: one of the variables needed for gradient computation has been modified "
                "by an inplace operation since an earlier backward call."
            )


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """It is never read, and takes no memory."""
    return tensor.new_empty(()).expand(tensor.shape)

"""Randomness. Each random operator of ours takes a seed, which PyTorch's generator gives.

So results follow `torch.manual_seed`, the backward pass needs only the seed to draw a mask again,
and a checkpoint's recomputation, which restores the generator, gets the same seeds.
"""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ortbridge import torch_internals
from ortbridge.torch_internals import BoxedCall

_library = torch.library.Library("ortbridge", "FRAGMENT")
# The tag keeps two seeds from being merged.
_library.define("seed(int tag, Device device) -> Tensor")
_tags = itertools.count()


def _unfilled(tag: int, device: torch.device) -> torch.Tensor:
    return torch.empty((), dtype=torch.int64, device=device)


_library.impl("seed", lambda *given: _unfilled(*given).random_(), "CompositeExplicitAutograd")
torch.library.register_fake("ortbridge::seed", _unfilled, lib=_library)
SEED = torch.ops.ortbridge.seed.default


def draw_seed(device: torch.device | str = "cpu") -> torch.Tensor:
    """An int64 of rank 0 that is new at each call of the graph."""
    return SEED(next(_tags), torch.device(device))


def random_state(device: torch.device) -> torch.Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


@contextlib.contextmanager
def drawing_again(device: torch.device, state: torch.Tensor | None) -> Iterator[None]:
    """From an earlier `random_state`, if there is one. The generator then goes on where it was."""
    with torch.random.fork_rng([device] if device.type == "cuda" else [], state is not None):
        if state is not None and device.type == "cuda":
            torch.cuda.set_rng_state(state, device)
        elif state is not None:
            torch.set_rng_state(state)
        yield


def seed_nodes(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    return graph.find_nodes(op="call_function", target=SEED)


def as_input(
    module: torch.fx.GraphModule,
) -> tuple[torch.fx.GraphModule, Callable[[BoxedCall], BoxedCall]]:
    """Gives the graph its seeds as one more input, and a wrapper for its call that draws them."""
    if not seed_nodes(module.graph):
        return module, lambda call: call
    graph = copy.deepcopy(module.graph)
    nodes = seed_nodes(graph)
    count, example = len(nodes), nodes[0].meta["val"]
    device = example.device
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        seeds = graph.placeholder("ortbridge_seeds")
    with example.fake_mode:
        seeds.meta["val"] = example.new_empty(count)
        for index, node in enumerate(nodes):
            node.target, node.args, node.kwargs = torch.ops.aten.select.int, (seeds, 0, index), {}
            node.meta = node.meta | {"val": seeds.meta["val"][index]}

    with_input = torch_internals.lazy_graph_module(module, graph)
    return with_input, lambda call: drawing(call, count, device)


def drawing(call: BoxedCall, count: int, device: torch.device) -> BoxedCall:
    """Gives `call` that many new seeds as its last argument, unless it takes none."""

    def with_seeds(arguments: list[Any]) -> Any:
        arguments.append(torch.empty(count, dtype=torch.int64, device=device).random_())
        return call(arguments)

    return with_seeds if count else call

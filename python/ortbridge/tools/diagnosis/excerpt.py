"""A run of consecutive operators, cut out of a graph that Dynamo captured."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ortbridge.tools.diagnosis.trial import copy_of
from ortbridge.tools.outputs import named_tensors


@dataclass
class GraphCall:
    """A graph, with the inputs and the global state that it was called with."""

    graph: fx.GraphModule
    inputs: tuple[Any, ...]
    grad_enabled: bool
    # The dtype of each device type that has autocast on.
    autocast: dict[str, torch.dtype]

    @contextlib.contextmanager
    def state(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad_enabled))
            for device, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(device, dtype))
            yield


def holds_tensors(node: fx.Node) -> bool:
    return bool(named_tensors(node.meta.get("example_value")))


def _is_setting(node: fx.Node) -> bool:
    """Whether the node only switches a mode, such as autocast or gradients."""
    plain = node.op == "call_function" and not holds_tensors(node)
    return plain and all(_is_setting(source) for source in node.all_input_nodes)


def operators(graph: fx.GraphModule) -> list[fx.Node]:
    calls = [node for node in graph.graph.nodes if node.op.startswith("call_")]
    return [node for node in calls if not _is_setting(node)]


def excerpt(
    graph: fx.GraphModule, kept: list[fx.Node], outputs: list[fx.Node]
) -> tuple[fx.GraphModule, list[fx.Node]]:
    """A graph of the `kept` nodes under the same modes, and the nodes that became its inputs."""
    inside = set(kept)
    read = dict.fromkeys([source for node in kept for source in node.all_input_nodes] + outputs)
    inside |= {n for n in graph.graph.nodes if _is_setting(n) or (n.op == "get_attr" and n in read)}
    inputs = [node for node in read if node not in inside]
    cut = fx.Graph()
    copies = {node: cut.placeholder(node.name) for node in inputs}
    for node in graph.graph.nodes:
        if node in inside:
            copies[node] = cut.node_copy(node, copies.__getitem__)
            copies[node].meta, copies[node].type = {}, None
    cut.output({node.name: copies[node] for node in outputs})
    return fx.GraphModule(graph, cut), inputs


def live_after(nodes: list[fx.Node]) -> list[fx.Node]:
    """The last of `nodes`, and those others that a later node reads, if they hold tensors."""
    inside = set(nodes)
    live = [n for n in nodes if n is nodes[-1] or any(user not in inside for user in n.users)]
    return [node for node in live if holds_tensors(node)]


def cut_out(call: GraphCall, start: int, stop: int) -> GraphCall:
    """Operators `start` to `stop` of a call, with the inputs that eager gives them."""
    nodes = operators(call.graph)
    part, needed = excerpt(call.graph, nodes[start:stop], live_after(nodes[start:stop]))
    before, sources = excerpt(call.graph, nodes[:start], needed)
    placeholders = call.graph.graph.find_nodes(op="placeholder")
    given = dict(zip(placeholders, copy_of(call.inputs), strict=True))
    with call.state(), torch.random.fork_rng([]):
        values = before(*(given[node] for node in sources))
    return GraphCall(part, copy_of(tuple(values.values())), call.grad_enabled, call.autocast)

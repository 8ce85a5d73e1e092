"""What stays on the host in a graph whose tensors are on a device.

Eager lets a CPU tensor of rank 0, such as an optimizer's step count, join an operation on any
device, and takes indices from the CPU too. A session wants all its inputs in one place.
"""

import copy
from collections.abc import Callable

import torch

from ortbridge import torch_internals
from ortbridge.capture.handles import takes_handles

aten = torch.ops.aten
_TRANSFER = aten._to_copy.default
_INDEXING = (aten.index.Tensor, aten.index_put.default)


def _tensors(*nodes: torch.fx.Node) -> list[torch.Tensor]:
    traced = torch_internals.pytree.tree_leaves([node.meta.get("val") for node in nodes])
    return [x for x in traced if isinstance(x, torch.Tensor)]


def is_host_work(node: torch.fx.Node) -> bool:
    """A copy to or from the host, or arithmetic on its numbers: no session would do it better."""
    tensors = _tensors(node, *node.all_input_nodes)
    if node.target is _TRANSFER and len({x.is_cpu for x in tensors}) == 2:
        return True
    return bool(tensors) and all(x.is_cpu and x.ndim == 0 for x in tensors)


def _host_operands(node: torch.fx.Node) -> list[torch.fx.Node]:
    if (
        node.target is _TRANSFER
        or takes_handles(node.target)
        or all(x.is_cpu for x in _tensors(node))
    ):
        return []
    return [
        operand
        for operand in node.all_input_nodes
        if isinstance(x := operand.meta.get("val"), torch.Tensor)
        and x.is_cpu
        and (x.ndim == 0 or node.target in _INDEXING)
    ]


def with_operands_sent(
    module: torch.fx.GraphModule, device: torch.device, is_ours: Callable[[object], bool]
) -> torch.fx.GraphModule:
    """Copies to `device` what the operators for which `is_ours` holds would read from the host."""

    def readers(graph: torch.fx.Graph) -> list[torch.fx.Node]:
        return [node for node in graph.nodes if is_ours(node.target) and _host_operands(node)]

    if device.type == "cpu" or not readers(module.graph):
        return module
    graph = copy.deepcopy(module.graph)
    sent: dict[torch.fx.Node, torch.fx.Node] = {}
    for node in readers(graph):
        for operand in _host_operands(node):
            if operand not in sent:
                with graph.inserting_before(node):
                    sent[operand] = graph.call_function(_TRANSFER, (operand,), {"device": device})
                traced = operand.meta["val"]
                with traced.fake_mode:
                    sent[operand].meta["val"] = _TRANSFER(traced, device=device)
            node.replace_input_with(operand, sent[operand])
    return torch_internals.lazy_graph_module(module, graph)

"""Outputs from which the graph computes others. Their gradients arise inside the backward graph."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from ortbridge.capture.fx_import import location_of
from ortbridge.torch_internals import gradients


def _is_differentiable(node: Node) -> bool:
    value = node.meta.get("example_value")
    parts = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(part, torch.Tensor) and part.requires_grad for part in parts)


class InnerOutputs:
    """Warns once if the program asks for such a gradient, by a hook or by `retain_grad`."""

    def __init__(self, captured: torch.fx.Graph) -> None:
        outputs: Any = captured.output_node().args[0]
        returned = set(captured.output_node().all_input_nodes)
        inner: set[Node] = set()
        for node in reversed(captured.nodes):
            if (node in returned or node in inner) and _is_differentiable(node):
                inner.update(filter(_is_differentiable, node.all_input_nodes))
        self._lines = {
            place: location_of(node)
            for place, node in enumerate(outputs)
            if node in inner and isinstance(node.meta["example_value"], torch.Tensor)
        }

    def watch(self, node: Any, outputs: Sequence[Any]) -> None:
        """`node` is autograd's, for the call that gave `outputs`."""
        if self._lines:
            watched = [(weakref.ref(outputs[place]), line) for place, line in self._lines.items()]
            node.register_prehook(lambda _: self._check(watched))

    def _check(self, watched: list[tuple[weakref.ref[torch.Tensor], str]]) -> None:
        for reference, line in watched:
            output = reference()
            if self._lines and output is not None and gradients.is_asked_for(output):
                self._lines = {}
                warnings.warn(
                    f"ortbridge: the tensor{line and ' made at '}{line} has a hook or retains its "
                    "gradient, but gets none from its uses inside the compiled graph. Call "
                    "torch._dynamo.graph_break() after it is made, or run this pass eagerly: "
                    "with ORTModule, through `.module`.",
                    stacklevel=1,
                )

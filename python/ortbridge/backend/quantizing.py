"""The option `quantize` for one of Dynamo's graphs, and the warnings when it does nothing."""

import dataclasses
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import torch

from ortbridge import _core, observers
from ortbridge.backend.graph_compiler import GraphCompiler
from ortbridge.capture import weights
from ortbridge.options import Options


class Quantizer:
    """Serves the graphs that AOTAutograd makes of one of Dynamo's."""

    def __init__(
        self, graph: torch.fx.Graph, examples: Sequence[Any], options: Options, target: _core.Target
    ) -> None:
        is_on = options.quantize and all(observer.quantize for observer in observers.active)
        self._options = options
        self._weights = weights.of_captured(graph, examples) if is_on else {}
        # The names of the forward graph's frozen inputs, which the backward graph has too.
        self._frozen: set[str] = set()
        if self._weights and (not target.has_our_kernels or target.has_cuda_kernels):
            self._weights = {}
            self._warn("it needs ortbridge's kernels for the CPU, and this graph runs elsewhere")

    def settings(
        self, compiler: GraphCompiler, frozen: Collection[int], unwritten: Collection[int]
    ) -> dict[str, Any]:
        """For `compiler.compile`. The places are of inputs, and a backward graph has neither."""
        if not self._weights:
            return {"frozen": frozen}
        graph, options = compiler.module.graph, self._options
        inputs = [node.name for node in graph.find_nodes(op="placeholder")]
        found = weights.of_traced(graph, self._weights)
        if compiler.kind != "backward":
            fixed = {n for n, w in found.items() if w.is_parameter and not w.needs_gradient}
            self._frozen = {
                name
                for place, name in enumerate(inputs)
                if place in frozen or (place in unwritten and name in fixed)
            }
        elif options.quantize == "int4":
            # Its matrices are rounded along their other axis, which would be a second large error.
            options = dataclasses.replace(options, quantize="int8")
        return {
            "frozen": {place for place, name in enumerate(inputs) if name in self._frozen},
            "weights": found,
            "quantization": weights.request(options, found, self._frozen),
        }

    def report(self, layers: Sequence[observers.Layer]) -> None:
        reasons = {layer.reason for layer in layers}
        if not any(layer.format for layer in layers):
            if weights.NEEDS_GRADIENT in reasons:
                self._warn(
                    "its weights need gradients. For inference, add freeze=True and call the model "
                    "under torch.no_grad(). For training, call requires_grad_(False) on its base"
                )
            return
        known = [name for weight in self._weights.values() for name in weight.names]
        for pattern in self._options.keep_precision:
            if not weights.is_named(pattern, known):
                warnings.warn(
                    f"ortbridge: keep_precision has {pattern!r}, which names no layer of a graph "
                    f"that was quantized. That graph has layers such as {layers[0].name!r}.",
                    stacklevel=1,
                )

    def _warn(self, reason: str) -> None:
        warnings.warn(
            f"ortbridge: quantize={self._options.quantize!r} leaves the model as it is, because "
            f"{reason}.",
            stacklevel=1,
        )

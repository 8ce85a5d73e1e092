"""`mode="reduce-overhead"`: each call of a graph on a GPU replays a CUDA graph."""

import warnings
from typing import Any

import torch

from ortbridge import torch_internals
from ortbridge.backend.graph_compiler import GraphCompiler
from ortbridge.capture.fx_import import name_of
from ortbridge.torch_internals import BoxedCall, cuda_graphs


def _obstacle(compiler: GraphCompiler) -> str | None:
    if not compiler.is_one_program:
        return "PyTorch runs part of it, such as a copy from the host or a read of a tensor's value"
    if node := cuda_graphs.unrecordable_node(compiler.module):
        return f"{name_of(node)} waits for the device"
    return None


class Replays:
    """For the graphs that come from one of Dynamo's."""

    def __init__(self) -> None:
        self._forward_is_recorded = False

    def wrap(self, call: BoxedCall, compiler: GraphCompiler) -> BoxedCall:
        is_backward = compiler.kind == "backward"
        # Saved activations keep their addresses only if the forward graph is replayed.
        if is_backward and not self._forward_is_recorded:
            return call
        if obstacle := _obstacle(compiler):
            warnings.warn(
                f'ortbridge: mode="reduce-overhead" cannot replay this {compiler.kind} graph, '
                f"because {obstacle}. It runs as in the default mode.",
                stacklevel=1,
            )
            return _announced(call, compiler.device) if is_backward else call
        static, written = cuda_graphs.static_and_written_inputs()
        if is_backward:
            inputs = compiler.module.graph.find_nodes(op="placeholder")
            static = [i for i, node in enumerate(inputs) if not node.name.startswith("tangents_")]
            written = ()
        self._forward_is_recorded = True
        return torch_internals.boxed(
            cuda_graphs.recorded(
                call, compiler.module, compiler.kind, compiler.device, static, written
            )
        )


def _announced(backward: BoxedCall, device: torch.device) -> BoxedCall:
    def call(arguments: list[Any]) -> Any:
        cuda_graphs.begin_backward(device)
        return backward(arguments)

    return torch_internals.boxed(call)

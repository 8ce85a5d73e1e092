"""PyTorch's recorder of CUDA graphs, which lets the forward and backward graphs share one pool."""

import sys
from typing import Any

import torch

from ortbridge.torch_internals import BoxedCall, forward_metadata


def unrecordable_node(module: torch.fx.GraphModule) -> torch.fx.Node | None:
    """The first operator whose kernel waits for the device, or otherwise cannot be recorded."""
    from torch._inductor import utils

    return utils.get_first_incompatible_cudagraph_node(module)


def static_and_written_inputs() -> tuple[list[int], tuple[int, ...]]:
    """Of the graph being compiled: the inputs that keep their addresses, and those it writes."""
    metadata = forward_metadata()
    if not metadata:
        return [], ()
    written = tuple(i for i, info in enumerate(metadata.input_info) if info.mutates_data)
    return list(metadata.static_input_indices), written


def recorded(
    call: BoxedCall,
    module: torch.fx.GraphModule,
    kind: str,
    device: torch.device,
    static: list[int],
    written: tuple[int, ...],
) -> BoxedCall:
    """Runs `call` once for each set of sizes, records it the next time, and then replays it."""
    from torch._inductor.cudagraph_trees import cudagraphify_impl
    from torch._inductor.cudagraph_utils import get_placeholder_info

    outputs: Any = module.graph.output_node().args[0]
    settings = {
        "device_index": device.index,
        "is_backward": kind == "backward",
        "is_inference": kind == "inference",
        "stack_traces": [getattr(node, "stack_trace", None) for node in outputs],
        "placeholders": tuple(get_placeholder_info(module.graph)),
        "mutated_input_idxs": written,
    }
    replay: Any = None

    def replaying(arguments: list[Any]) -> Any:
        nonlocal replay
        # It must see real arguments, to tell which are sizes.
        replay = replay or cudagraphify_impl(call, arguments, static, **settings)
        return replay(arguments)

    return replaying


def begin_backward(device: torch.device) -> None:
    """Tells the recorder of a backward pass that it does not run itself."""
    from torch._inductor.cudagraph_trees import get_manager

    if manager := get_manager(device.index, create_if_none_exists=False):
        manager.set_to_running_backward()


def forget_recordings() -> None:
    if recorder := sys.modules.get("torch._inductor.cudagraph_trees"):
        recorder.reset_cudagraph_trees()

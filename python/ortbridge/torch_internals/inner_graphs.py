"""Takes a part of Dynamo's graph through AOTAutograd, before the whole goes."""

from collections.abc import Mapping
from typing import Any

import torch

from ortbridge.torch_internals import boxed, is_pure, tracing_state


def never_records_gradients(graph: torch.fx.Graph) -> bool:
    switches = graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    is_on = torch.is_grad_enabled() or any(node.args[0] for node in switches)
    return tracing_state.is_checked_release() and not is_on


def example_like(example: Any) -> Any:
    """Dynamo's examples belong to another fake mode than the backend's."""
    if not isinstance(example, torch.Tensor):
        return example
    sizes, strides, offset = example.shape, example.stride(), example.storage_offset()
    length = example.untyped_storage().nbytes() // example.element_size()
    with torch._guards.TracingContext.get().fake_mode:  # type: ignore[union-attr]
        if example._base is None and type(offset) is int and offset == 0:
            made = torch.empty_strided(sizes, strides, dtype=example.dtype)
        else:
            made = (
                torch.empty(length, dtype=example.dtype).as_strided(sizes, strides, offset).detach()
            )
    return made.requires_grad_(example.requires_grad and not made.is_inference())


def layout_under_tracing(x: Any) -> object:
    """The same for an example and for the wrapper that AOTAutograd puts around one."""
    is_tensor = isinstance(x, torch.Tensor)
    numbers = (*x.shape, *x.stride(), x.storage_offset()) if is_tensor else (x,)
    sizes = [n.node.expr if isinstance(n, torch.SymInt) else n for n in numbers]
    return sizes, is_tensor and (x.dtype, x.device)


def traced_if_pure(
    module: torch.fx.GraphModule, examples: list[Any], decompositions: Mapping[Any, Any]
) -> torch.fx.GraphModule | None:
    """None if the graph writes to an input, or if a result shares memory with anything."""
    from torch._functorch.aot_autograd import aot_module_simplified

    found = []

    def keep(traced: Any, _: object) -> Any:
        results = [getattr(x, "meta", {}).get("val") for x in traced.graph.output_node().args[0]]
        is_own = is_pure() and all(x is not None and x.storage_offset() == 0 for x in results)
        if is_own and len(traced.graph.find_nodes(op="placeholder")) == len(examples):
            found.append(traced)
        return boxed(lambda arguments: None)

    context = torch._guards.TracingContext.get()
    metadata = context.fw_metadata
    try:
        aot_module_simplified(module, examples, keep, decompositions=dict(decompositions))  # type: ignore[arg-type]
    finally:
        context.fw_metadata = metadata
    return found[0] if found else None

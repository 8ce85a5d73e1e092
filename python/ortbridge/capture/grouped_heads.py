"""Gives attention the key and value heads that a model repeats for it, unrepeated.

This comes before autograd, which would save the copies and sum their gradients.
"""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true


def _shape(node: Any) -> Any:
    example = node.meta.get("example_value") if isinstance(node, Node) else None
    return example.shape if isinstance(example, torch.Tensor) else ()


def _same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(
        statically_known_true(a == b) for a, b in zip(first, second, strict=True)
    )


def _calls(node: Any, *methods: str) -> bool:
    return isinstance(node, Node) and node.op == "call_method" and node.target in methods


def _unrepeated(node: Any) -> Any:
    """The [batch, groups, 1, length, width] whose heads `node` repeats, or None."""
    if not (_calls(node, "reshape", "flatten") and len(node.users) == 1):
        return None
    expansion = node.args[0]
    if not _calls(expansion, "expand") or len(_shape(expansion)) != 5:
        return None
    batch, groups, copies, length, width = _shape(expansion)
    fits = _same(_shape(node), (batch, groups * copies, length, width))
    source = expansion.args[0]
    return source if fits and _same(_shape(source), (batch, groups, 1, length, width)) else None


def _origin_of(node: Node) -> dict[str, Any]:
    return {key: node.meta[key] for key in ("nn_module_stack", "stack_trace") if key in node.meta}


def _gpu_kernel_shares_heads(call: Node) -> bool:
    """Otherwise PyTorch would give up its fused kernels for a formula that stores the scores."""
    result = call.meta["example_value"]
    mask = call.args[3] if len(call.args) > 3 else call.kwargs.get("attn_mask")
    if mask is not None or result.itemsize != 2:
        return False
    if not result.is_cuda:
        return True
    if not torch.backends.cuda.flash_sdp_enabled():
        return False
    widest_head, oldest_card = 256, (8, 0)
    return torch.cuda.get_device_capability(result.device) >= oldest_card and statically_known_true(
        result.shape[-1] <= widest_head
    )


def share_repeated_heads(graph: Graph, on_gpu: bool = False) -> bool:
    """Rewrites a graph of Dynamo's, and says whether it changed."""
    changed = False
    attention = torch.nn.functional.scaled_dot_product_attention
    for call in graph.find_nodes(op="call_function", target=attention):
        repeated = call.args[1:3]
        sources = [_unrepeated(node) for node in repeated]
        if len(sources) < 2 or None in sources or len(_shape(call.args[0])) != 4:
            continue
        if on_gpu and not _gpu_kernel_shares_heads(call):
            continue
        heads = [_shape(node)[:2] for node in (*call.args[:2], *sources)]
        if not (_same(*heads[:2]) and _same(*heads[2:])):
            continue
        for place, (node, source) in enumerate(zip(repeated, sources, strict=True), 1):
            _, groups, copies, *_ = _shape(node.args[0])
            with graph.inserting_before(node):
                shared = graph.call_method("squeeze", (source, 2))
                shared.meta = _origin_of(node)
                # Where the reshape copies, it is safe from later writes, and so is the clone,
                # which costs nothing once lowered.
                if not (statically_known_true(groups == 1) or statically_known_true(copies == 1)):
                    shared = graph.call_method("clone", (shared,))
                    shared.meta = _origin_of(node)
            call.update_arg(place, shared)
            for unused in (node, node.args[0]):
                if not unused.users:
                    graph.erase_node(unused)
        call.update_kwarg("enable_gqa", True)
        changed = True
    return changed

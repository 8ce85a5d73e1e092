"""Keeps PyTorch's partitioner from losing a size that depends on data."""

import contextlib
from typing import Any

import torch

from ortbridge.torch_internals.releases import rely_on


def keeping_size_symbols(graph: torch.fx.Graph) -> contextlib.AbstractContextManager[Any]:
    """It merges equal calls, such as two of `nonzero`, though each has its own symbol for a size.

    Then nothing defines the second symbol, which later nodes still have in their shapes.
    """
    from torch._functorch import config

    rely_on(config, "cse")
    sources = [node.target for node in graph.nodes if node.meta.get("unbacked_bindings")]
    return config.patch(cse=False) if len(set(sources)) < len(sources) else contextlib.nullcontext()


def inputs_written_afterwards(joint: torch.fx.Graph) -> list[torch.fx.Node]:
    """Those whose new values the forward graph returns, for AOTAutograd to copy in."""
    outputs = joint.output_node().meta.get("desc", ())
    written = [x.mutated_input for x in outputs if hasattr(x, "mutated_input")]
    return [node for node in joint.find_nodes(op="placeholder") if node.meta.get("desc") in written]

"""What a graph's higher derivatives need to know of it, from the time that it was compiled."""

import dataclasses
from typing import Any

import torch

from ortbridge import torch_internals
from ortbridge.ops import ctc_loss, seeds
from ortbridge.ops.linear_loss import LINEAR_LOSS
from ortbridge.torch_internals import autograd_nodes, graph_pickles, interpreting

# For the operators of ours in Dynamo's graph, what eager would have called.
AS_IN_EAGER: dict[Any, Any] = {
    LINEAR_LOSS: LINEAR_LOSS,
    torch.ops.ortbridge.ctc_loss: ctc_loss.in_pytorch,
}


@dataclasses.dataclass
class Recipe:
    """The cache keeps this."""

    # Dynamo's graph, without its examples.
    module: bytes | torch.fx.GraphModule | None
    device: torch.device
    # The places of the inputs that it writes, and of those that autograd's node returns first.
    written: list[int]
    given_back: list[int]
    draws_numbers: bool
    autocast: torch.dtype | None
    # Why it has no higher derivative.
    obstacle: str

    @classmethod
    def of(
        cls, captured: torch.fx.GraphModule, forward: torch.fx.Graph, device: torch.device
    ) -> "Recipe":
        """While AOTAutograd compiles `forward`."""
        written = autograd_nodes.written_inputs(forward)
        obstacle = _opaque_call(captured) or _attention_with_dropout(forward)
        if written is None:
            obstacle = "writes to an input that shares memory with another"
        kind = device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        draws = any(
            node.target is seeds.SEED
            or torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            for node in forward.nodes
            if not _is_pytorchs_attention(node)
        )
        module = None if obstacle else graph_pickles.bare_copy(captured)
        given_back = autograd_nodes.inputs_given_back(forward)
        return cls(module, device, written or [], given_back, draws, autocast, obstacle)

    def pickled(self) -> "Recipe":
        if not isinstance(self.module, torch.fx.GraphModule):
            return self
        return dataclasses.replace(self, module=graph_pickles.dumps(self.module))

    def opened(self) -> "Recipe":
        if not isinstance(self.module, bytes):
            return self
        return dataclasses.replace(self, module=graph_pickles.loads(self.module))


def _opaque_call(module: torch.fx.GraphModule) -> str:
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            is_operator = torch_internals.is_operator(node.target) or hasattr(
                node.target, "overloads"
            )
            is_ours = is_operator and str(node.target).startswith("ortbridge.")
            if (is_ours and node.target not in AS_IN_EAGER) or interpreting.is_opaque(node):
                return f"calls {node.target}"
    return ""


def _is_pytorchs_attention(node: torch.fx.Node) -> bool:
    return str(node.target).startswith("aten._scaled_dot_product_")


def _attention_with_dropout(forward: torch.fx.Graph) -> str:
    """No other kernel would draw the same mask."""
    for node in filter(_is_pytorchs_attention, forward.nodes):
        names = (name for name, _ in torch_internals.parameters_of(node.target))
        if (dict(zip(names, node.args, strict=False)) | dict(node.kwargs)).get("dropout_p"):
            return "has dropout inside one of PyTorch's attention kernels"
    return ""

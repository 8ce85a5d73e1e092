"""What it takes to answer for AOTAutograd's node in a backward pass that is itself recorded."""

import collections
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ortbridge.torch_internals import captured_place, forward_metadata
from ortbridge.torch_internals.releases import rely_on

# Where a gradient goes: a node, and the number of its input.
Edge = tuple[Any, int]
_version = operator.attrgetter("_version")


def versions_of(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return list(map(_version, tensors))
    except RuntimeError:
        return [0 if x.is_inference() else x._version for x in tensors]


def base_of(view: Tensor) -> Tensor:
    return view if view._base is None else view._base


def packing_hook() -> Callable[..., Any] | None:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def written_inputs(forward: torch.fx.Graph) -> list[int] | None:
    """Among Dynamo's inputs, for the graph being compiled. None if AOTAutograd has merged one."""
    inputs = forward.find_nodes(op="placeholder")
    places: list[Any] = [
        captured_place(node)
        for node, info in zip(inputs, forward_metadata().input_info, strict=False)
        if info.mutates_data or info.mutates_metadata
    ]
    return None if None in places else places


def inputs_given_back(forward: torch.fx.Graph) -> list[Any]:
    """The places of the written inputs whose new values are the node's first outputs."""
    inputs = forward.find_nodes(op="placeholder")
    return [captured_place(inputs[i]) for i in forward_metadata().mutated_inp_runtime_indices]


class _Saving(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty(0)


def saved_through_hooks(tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
    """Saves them as an operator would, and gives the way to get them back, with their history."""
    result = _Saving.apply(torch.empty(0, requires_grad=True), *tensors)
    return lambda: result.grad_fn.saved_tensors


def edge_of(tensor: Tensor) -> Edge:
    with torch.enable_grad():
        edge = torch.autograd.graph.get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def edges_of(node: Any) -> list[Edge | None]:
    """For each argument of a Function's call. `next_functions` has only those that are tensors."""
    edges = (edge for edge in node.next_functions if edge[0] is not None)
    return [next(edges) if needs else None for needs in node.needs_input_grad]


def is_wanted(edge: Edge) -> bool:
    """Whether the running backward pass goes along the edge."""
    try:
        return torch._C._will_engine_execute_node(edge[0])
    except RuntimeError:
        # It refuses to say of a leaf that `autograd.grad` was asked for.
        return True


def roots_of(node: Any, outputs: Sequence[Any]) -> dict[int, tuple[int, bool]]:
    """By the number of each of the node's outputs: which of `outputs` it is, or is the base of."""
    roots = {}
    for place, output in enumerate(outputs):
        if not isinstance(output, Tensor):
            continue
        if output.grad_fn is node:
            roots[output.output_nr] = place, False
        elif (base := base_of(output)).grad_fn is node:
            roots.setdefault(base.output_nr, (place, True))
    return roots


def leave_note(node: Any, note: object) -> None:
    node.ortbridge_note = note


def intercept_backward(node: Any, recorded: Callable[[Any, Any, Sequence[Any]], Any]) -> None:
    """Has all nodes of this one's class first ask `recorded(node, note, gradients)`, in grad mode.

    It may give None to decline. A note is dropped when autograd frees the node's saved tensors.
    """
    rely_on(node, "_forward_cls")
    function = node._forward_cls
    original, is_boxed = function.backward, getattr(function, "boxed_grads_call", False)

    def backward(ctx: Any, *grads: Any) -> Any:
        keeps = torch._C._autograd._get_current_graph_task_keep_graph()
        note = vars(ctx).get("ortbridge_note") if keeps else vars(ctx).pop("ortbridge_note", None)
        if torch.is_grad_enabled():
            found = recorded(ctx, note, grads[0] if is_boxed else grads)
            if found is not None:
                return found
        del note
        return original(ctx, *grads)

    function.backward = staticmethod(backward)


def clones_of(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """On a GPU, the statistics of all of a net's batch norms take one launch for each dtype."""
    clones, batches = [], collections.defaultdict(list)
    for x in tensors:
        is_plain = type(x) is torch.Tensor and not x.requires_grad
        clones.append(torch.empty_like(x) if is_plain else x.clone())
        if is_plain:
            batches[x.dtype].append((clones[-1], x))
    for pairs in batches.values():
        torch._foreach_copy_([clone for clone, _ in pairs], [x for _, x in pairs])
    return clones

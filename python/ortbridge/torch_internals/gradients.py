"""AOTAutograd's node in autograd's graph, and the backward graph that it calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ortbridge.torch_internals import forward_metadata
from ortbridge.torch_internals.releases import rely_on

NodeFinder = Callable[[Sequence[Any]], Any]


def node_finder(metadata: Any = None) -> NodeFinder | None:
    """For the forward graph being compiled, the way from a call's outputs to its autograd node.

    None if AOTAutograd cannot pass on a missing gradient, as for subclasses of tensors.
    """
    from torch._dynamo import compiled_autograd, config
    from torch._functorch._aot_autograd.schemas import PlainTensorMeta

    metadata = metadata or forward_metadata()
    if not metadata or metadata.tokens:
        return None
    signature = (*metadata.subclass_inp_meta, *metadata.subclass_fw_graph_out_meta)
    is_traced_again = config.compiled_autograd or compiled_autograd.compiled_autograd_enabled
    if is_traced_again or not all(isinstance(meta, PlainTensorMeta) for meta in signature):
        return None
    kinds = {
        info.output_type.name: place
        for place, info in enumerate(metadata.output_info)
        if info.requires_grad
    }
    for kind, place in kinds.items():
        if kind in ("non_alias", "unsafe_view_alias"):
            return lambda outputs: outputs[place].grad_fn
        if kind in ("alias_of_intermediate", "alias_of_intermediate_save_as_output"):
            return lambda outputs: getattr(outputs[place]._base, "grad_fn", None)
    return None


def is_asked_for(tensor: torch.Tensor) -> bool:
    """Whether the program waits for the gradient of a tensor that is no leaf."""
    return tensor.retains_grad or bool(tensor._backward_hooks)


def passing_missing_gradients(
    call: Callable[..., Any], node_of: NodeFinder, watch: Callable[[Any, Sequence[Any]], None]
) -> Callable[..., Any]:
    def forward(*arguments: Any) -> Any:
        outputs = call(*arguments)
        if isinstance(node := node_of(outputs), torch.autograd.function.FunctionCtx):
            node.set_materialize_grads(False)
            watch(node, outputs)
        return outputs

    return forward


def running_node() -> Any:
    return torch._C._current_autograd_node()


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def _saved_or_kept(node: Any) -> tuple[torch.Tensor, ...]:
    try:
        return vars(torch._C._FunctionBase)["saved_tensors"].__get__(node)
    except RuntimeError:
        if "ortbridge_kept" not in vars(node):
            raise
    node.ortbridge_is_freed = True
    return node.ortbridge_kept[0]


def keep(node: Any, tensors: list[torch.Tensor], note: object) -> None:
    """Has the node give `tensors` to its next backward call, if autograd has freed its own.

    They stand for all the tensors that the backward graph takes, but for the gradients.
    """
    rely_on(torch._C._FunctionBase, "saved_tensors")
    type(node).saved_tensors = property(_saved_or_kept)
    # AOTAutograd holds the last ones itself.
    count = len(tensors) - len(getattr(node, "_tensors_no_vc_check", ()))
    node.ortbridge_kept = tuple(tensors[:count]), note


def take_kept(node: Any) -> tuple[Any, bool]:
    """The note that `keep` left, and whether the running call got the tensors that came with it."""
    fields = getattr(node, "__dict__", {})
    return fields.pop("ortbridge_kept", (None, None))[1], fields.pop("ortbridge_is_freed", False)


def size_in(backward: torch.fx.Graph, size: Any) -> torch.fx.Node | int:
    """Works out a size from its symbols, each of which is an input of a backward graph."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    if isinstance(size, int) or size.node.expr.is_Integer:
        return int(size)
    tracer = torch.fx.proxy.GraphAppendingTracer(backward)
    symbols: dict[Any, Any] = {
        node.meta["val"].node.expr: torch.fx.Proxy(node, tracer)
        for node in backward.find_nodes(op="placeholder")
        if isinstance(node.meta.get("val"), torch.SymInt)
    }

    def value_of(node: Any) -> Any:
        if "val" not in node.meta:
            node.meta["val"] = node.target(*torch.fx.map_arg(node.args, value_of))
        return node.meta["val"]

    result = sympy_interp(PythonReferenceAnalysis, symbols, size.node.expr).node
    value_of(result)
    return result

"""Decides what the forward graph saves for the backward graph."""

from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy

from ortbridge import torch_internals
from ortbridge.capture.fx_import import base_of, has_lowering
from ortbridge.capture.left_whole import is_asked_of_pytorch
from ortbridge.ops import loss, seeds
from ortbridge.options import Options
from ortbridge.torch_internals.partitioning import inputs_written_afterwards, keeping_size_symbols


def split(
    joint: torch.fx.GraphModule, inputs: object, **settings: Any
) -> tuple[torch.fx.GraphModule, torch.fx.GraphModule]:
    """A minimum cut, which recomputes views and cheap elementwise steps instead of saving them."""
    _read_clamped_results(joint.graph)
    _pad_again(joint.graph)
    _normalize_again(joint.graph)
    _keep_old_contents(joint.graph)
    for node in seeds.seed_nodes(joint.graph):
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    loss.save_narrow_logits(joint.graph)
    with keeping_size_symbols(joint.graph):
        return torch_internals.min_cut_partition(joint, inputs, **settings)


def _exposed(graph: torch.fx.Graph) -> set[torch.fx.Node]:
    """The caller may write to these, so they cannot be saved in the place of something else."""
    returned = map(base_of, graph.output_node().all_input_nodes)
    return {*returned, *graph.find_nodes(op="placeholder")}


def _keep_old_contents(graph: torch.fx.Graph) -> None:
    """The cut would compute things again from an input that the forward pass has overwritten."""
    aten = torch.ops.aten
    aliases = set()
    for node in graph.output_node().all_input_nodes:
        while node is not base_of(node):
            aliases.add(node)
            node = node.all_input_nodes[0]
    first = next(node for node in graph.nodes if node.op != "placeholder")
    writes = {
        write.all_input_nodes[0]: write
        for write in graph.find_nodes(op="call_function", target=aten.copy_.default)
        if write.meta.get("partitioner_tag") != "must_be_in_backward"
    }
    for x in [*writes, *inputs_written_afterwards(graph)]:
        if x.op != "placeholder":
            continue
        readers = [user for user in x.users if user is not writes.get(x) and user.op != "output"]
        with graph.inserting_before(first):
            old = graph.call_function(aten.clone.default, (x,))
        with x.meta["val"].fake_mode:
            old.meta["val"] = x.meta["val"].detach().clone()
        old.meta.update(recompute=CheckpointPolicy.MUST_SAVE, partitioner_tag="is_forward")
        for reader in readers:
            # A view that is returned, or that counts on the input's strides, stays one of it.
            if "as_strided" not in str(reader.target) and reader not in aliases:
                reader.replace_input_with(x, old)


def _read_clamped_results(graph: torch.fx.Graph) -> None:
    """A clamp's result shows where it clamped, and the next layer saves that anyway."""
    aten = torch.ops.aten
    exposed = _exposed(graph)
    for gradient in graph.find_nodes(op="call_function", target=aten.hardtanh_backward.default):
        x, *limits = gradient.args[1:]
        # Limits that every dtype holds exactly.
        if not all(isinstance(n, int | float) and abs(n) <= 128 and n % 1 == 0 for n in limits):
            continue
        for user in list(x.users):
            given = (*user.args[1:], *(-1, 1)[len(user.args) - 1 :])
            if (
                user.target is aten.hardtanh.default
                and given == tuple(limits)
                and user not in exposed
            ):
                gradient.update_arg(1, user)


def _pad_again(graph: torch.fx.Graph) -> None:
    """Zeros around a convolution's input become its own padding, unless the copy is saved."""
    aten = torch.ops.aten
    convolutions = (aten.convolution.default, aten.convolution_backward.default)
    exposed = _exposed(graph)
    for pad in graph.find_nodes(op="call_function", target=aten.constant_pad_nd.default):
        if base_of(pad.args[0]) in exposed:
            continue
        is_zeros = not any(pad.args[2:]) and "recompute" not in pad.meta
        if is_zeros and all(user.target in convolutions for user in pad.users):
            pad.meta.update(recompute=CheckpointPolicy.PREFER_RECOMPUTE, ac_graph_id=0)


def _is_elementwise(node: torch.fx.Node) -> bool:
    """PyTorch has not tagged the gradients of all activations."""
    untagged = [f"aten.{name}_backward.default" for name in ("hardswish", "leaky_relu", "mish")]
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or str(node.target) in untagged


def _normalize_again(graph: torch.fx.Graph) -> None:
    """An activation's gradient can get a batch norm's result from its input, which is saved."""
    aten = torch.ops.aten
    exposed = _exposed(graph)

    def again(op: Any, *args: Any) -> torch.fx.Node:
        node = graph.call_function(op, args)
        with x.meta["val"].fake_mode:
            node.meta["val"] = op(*torch.fx.map_arg(args, lambda given: given.meta["val"]))
        node.meta.update(recompute=CheckpointPolicy.PREFER_RECOMPUTE, ac_graph_id=0)
        return node

    training = aten._native_batch_norm_legit_functional.default
    for norm in graph.find_nodes(op="call_function", target=training):
        x, weight, bias, _, _, is_training = norm.args[:6]
        results = {user.args[1]: user for user in norm.users}
        if not (weight and bias and is_training and results.keys() >= {0, 1, 2}):
            continue
        y, example = results[0], x.meta["val"]
        readers = [user for user in y.users if user.meta.get("partitioner_tag") == "is_backward"]
        is_plain = example.dtype == torch.float32 and "recompute" not in norm.meta
        if y in exposed or not (readers and all(map(_is_elementwise, readers)) and is_plain):
            continue
        with graph.inserting_before(min(readers)):
            scale = again(aten.mul.Tensor, results[2], weight)
            shift = again(aten.sub.Tensor, bias, again(aten.mul.Tensor, results[1], scale))
            column = [-1] + [1] * (example.dim() - 2)
            scaled = again(aten.mul.Tensor, x, again(aten.view.default, scale, column))
            made = again(aten.add.Tensor, scaled, again(aten.view.default, shift, column))
        for reader in readers:
            reader.replace_input_with(y, made)


def takes_any_strides(backward: torch.fx.GraphModule, options: Options) -> bool:
    """Whether saved tensors may come in whatever memory order our kernels left them."""
    return not any(
        "as_strided" in str(node.target)
        or not has_lowering(node.target)
        or is_asked_of_pytorch(node, options)
        for node in backward.graph.nodes
        if torch_internals.is_operator(node.target) and not torch_internals.is_symbolic(node)
    )

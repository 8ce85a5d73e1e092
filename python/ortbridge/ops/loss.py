"""Cross-entropy as one operator, so that no log-probabilities are written or saved.

`ortbridge::cross_entropy` gives each row's loss, which is 0 where the target is ignored, and the
row's totals: its largest logit, and the log of the sum of exponentials relative to that. The
gradient needs only those and the logits.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy

from ortbridge import torch_internals
from ortbridge.ops.overrides import override

_NO_REDUCTION, _MEAN = 0, 1

_library = torch.library.Library("ortbridge", "FRAGMENT")
_library.define("cross_entropy(Tensor logits, Tensor target, int ignore_index) -> (Tensor, Tensor)")
_library.define(
    "cross_entropy_backward(Tensor grad, Tensor logits, Tensor target, Tensor totals,"
    " int ignore_index) -> Tensor"
)


def _widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32)).contiguous()


def _forward(logits: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    logits = _widened(logits)
    largest = logits.amax(-1, keepdim=True)
    shifted = logits - largest
    rest = shifted.exp().sum(-1, keepdim=True).log()
    counted = target != ignore_index
    picked = shifted.gather(-1, (target * counted).unsqueeze(-1))
    loss = torch.where(counted, (rest - picked).squeeze(-1), 0)
    return loss.contiguous(), torch.cat([largest, rest], -1)


def _backward(
    grad: Tensor, logits: Tensor, target: Tensor, totals: Tensor, ignore_index: int
) -> Tensor:
    chances = (_widened(logits) - totals[..., :1] - totals[..., 1:]).exp()
    is_target = torch.arange(logits.shape[-1], device=logits.device) == target.unsqueeze(-1)
    grad = torch.where(target != ignore_index, grad, 0).unsqueeze(-1)
    return ((chances - is_target.to(chances.dtype)) * grad).to(logits.dtype).contiguous()


def _forward_shapes(logits: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(logits.dtype, torch.float32)
    rows = logits.shape[:-1]
    return logits.new_empty(rows, dtype=dtype), logits.new_empty((*rows, 2), dtype=dtype)


def _backward_shape(grad: Tensor, logits: Tensor, *others: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, target, ctx.ignore_index = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(logits, target, output[1])


def _gradient(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
    backward = torch.ops.ortbridge.cross_entropy_backward
    return backward(grad, *ctx.saved_tensors, ctx.ignore_index), None, None


_library.impl("cross_entropy", _forward, "CompositeExplicitAutograd")
_library.impl("cross_entropy_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("ortbridge::cross_entropy", _forward_shapes, lib=_library)
torch.library.register_fake("ortbridge::cross_entropy_backward", _backward_shape, lib=_library)
torch.library.register_autograd(
    "ortbridge::cross_entropy", _gradient, setup_context=_save, lib=_library
)


def save_narrow_logits(joint: torch.fx.Graph) -> None:
    """Has the backward pass keep the logits as they were before any copy, or widening."""
    aten = torch.ops.aten
    views = (aten.view.default, aten.permute.default, aten.slice.Tensor, aten.transpose.int)
    op = torch.ops.ortbridge.cross_entropy.default
    for loss in joint.find_nodes(op="call_function", target=op):
        steps = [loss.all_input_nodes[0]]
        while steps[-1].target in (*views, aten.clone.default):
            steps.append(steps[-1].all_input_nodes[0])
        # The override's clone has done its job. Saved, it would be a copy of returned logits.
        for clone in [step for step in steps if step.target is aten.clone.default][:1]:
            (source,) = clone.all_input_nodes
            if str(source.meta["val"].stride()) == str(clone.meta["val"].stride()):
                clone.replace_all_uses_with(source)
        cast = steps[-1]
        if cast.target is not aten._to_copy.default or "recompute" in cast.meta:
            continue
        if cast.all_input_nodes[0].meta["val"].itemsize < cast.meta["val"].itemsize:
            for step in steps:
                step.meta.update(recompute=CheckpointPolicy.PREFER_RECOMPUTE, ac_graph_id=0)


def _is_ordinary(logits: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    """Whether the targets are class indices, and PyTorch would accept the arguments."""
    if logits.dim() < 2 or not logits.is_floating_point() or target.dtype != torch.int64:
        return False
    if weight is not None and (
        weight.shape != logits.shape[1:2] or weight.dtype != logits.dtype or weight.requires_grad
    ):
        return False
    return logits.shape[1] > 0 and target.shape == logits.shape[:1] + logits.shape[2:]


@override(torch.ops.aten.cross_entropy_loss)
def _cross_entropy_loss(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Any:
    # The kernel wants the classes side by side in memory, which they are not in an image.
    if (
        label_smoothing != 0
        or not isinstance(ignore_index, int)
        or not torch_internals.are_plain_tensors(logits, target)
        or not _is_ordinary(logits, target, weight)
        or (logits.dim() > 2 and logits.stride(1) != 1)
    ):
        return NotImplemented
    # Eager does not save the logits, so they may be written later. A clone costs nothing lowered.
    loss, _ = torch.ops.ortbridge.cross_entropy(logits.clone().movedim(1, -1), target, ignore_index)
    weights = counted = target != ignore_index
    if weight is not None:
        weights = torch.where(counted, weight[target * counted], 0)
        loss = loss * weights
    if reduction == _MEAN:
        loss = loss.sum() / weights.sum(dtype=loss.dtype)
    elif reduction != _NO_REDUCTION:
        loss = loss.sum()
    # On a GPU, autocast widens only the last step of the loss, which is further down.
    return loss if torch.is_autocast_enabled(logits.device.type) else loss.to(logits.dtype)

"""CTC loss as one operator that gives its gradient too.

PyTorch's own saves a tensor whose size depends on the lengths, which ends a graph.
"""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ortbridge.torch_internals.substitutes import Substitute, are_on_host

_library = torch.library.Library("ortbridge", "FRAGMENT")
_library.define(
    "ctc_loss(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths,"
    " int blank, bool gradient) -> Tensor[]"
)


def _forward(log_probs: Tensor, *others: Any) -> list[Tensor]:
    *labels, blank, gradient = others
    losses, forward = torch.ops.aten._ctc_loss.Tensor(log_probs, *labels, blank)
    if not gradient:
        return [losses]
    backward = torch.ops.aten._ctc_loss_backward.Tensor
    ones = torch.ones_like(losses)
    return [losses, backward(ones, log_probs, *labels, losses, forward, blank).contiguous()]


def in_pytorch(log_probs: Tensor, *others: Any) -> list[Tensor]:
    """The losses, with the gradient that eager gives them."""
    return [torch.ops.aten._ctc_loss.Tensor(log_probs, *others[:-1])[0]]


def _shapes(log_probs: Tensor, *others: Any) -> list[Tensor]:
    shapes = [log_probs.shape[1:2], log_probs.shape]
    return [log_probs.new_empty(shape) for shape in shapes[: 1 + others[-1]]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output[1:])


def _gradient(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    # A loss that is left out may have a gradient of NaN.
    grad = grads[0].unsqueeze(1)
    return torch.where(grad == 0, 0, ctx.saved_tensors[0] * grad), *[None] * 5


_library.impl("ctc_loss", _forward, "CompositeExplicitAutograd")
torch.library.register_fake("ortbridge::ctc_loss", _shapes, lib=_library)
torch.library.register_autograd("ortbridge::ctc_loss", _gradient, setup_context=_save, lib=_library)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """What Dynamo traces in the place of `F.ctc_loss`, for float32."""
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{reduction} is not a valid value for reduction")
    steps = torch.as_tensor(input_lengths).reshape(-1)
    lengths = torch.as_tensor(target_lengths).reshape(-1)
    if steps.is_floating_point() or lengths.is_floating_point():
        raise RuntimeError("input_lengths and target_lengths must be integral")
    is_batch = log_probs.dim() != 2
    batch = log_probs if is_batch else log_probs.unsqueeze(1)
    gradient = log_probs.requires_grad and torch.is_grad_enabled()
    losses = torch.ops.ortbridge.ctc_loss(batch, targets, steps, lengths, blank, gradient)[0]
    if zero_infinity:
        losses = torch.where(losses == torch.inf, 0, losses)
    if reduction == "mean":
        return (losses / lengths.clamp(min=1)).mean()
    return losses if reduction == "none" and is_batch else losses.sum()


def _has_kernel(log_probs: Any, **_: object) -> bool:
    return are_on_host(log_probs) and log_probs.dtype == torch.float32


def _no_flags(*_: object, **__: object) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


SUBSTITUTES = {
    F.ctc_loss: Substitute(ctc_loss, _has_kernel),
    # Speech models turn cuDNN off around this loss. With no tensor on a GPU that changes nothing.
    torch.backends.cudnn.flags: Substitute(_no_flags, lambda **_: not torch.cuda.is_initialized()),
}

"""A linear layer and its cross-entropy as one operator, so that the logits are never whole.

`ortbridge::linear_loss` is the sum of the losses, as a composite of PyTorch's operators.
`ortbridge::linear_cross_entropy` overrides it. That gives each row's loss, and then the gradients
of their sum that are asked for.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ortbridge import torch_internals
from ortbridge.ops.overrides import override

_OPERANDS = "Tensor x, Tensor weight, Tensor? bias, Tensor target, int ignore_index"
_library = torch.library.Library("ortbridge", "FRAGMENT")
_library.define(f"linear_loss({_OPERANDS}) -> Tensor")
_library.define(
    f"linear_cross_entropy({_OPERANDS}, bool x_grad, bool weight_grad, bool bias_grad) -> Tensor[]"
)


def _unfused(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignored: int
) -> Tensor:
    logits = F.linear(x, weight, bias)
    return F.cross_entropy(logits, target, ignore_index=ignored, reduction="sum")


def _shapes(x: Tensor, weight: Tensor, *others: Any) -> list[Tensor]:
    gradients = zip((x.shape, weight.shape, weight.shape[:1]), others[-3:], strict=True)
    return [x.new_empty(x.shape[:1]), *(x.new_empty(shape) for shape, on in gradients if on)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.wanted = inputs[-3:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output[1:])


def _gradient(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    # The losses are only ever summed, so they all have the same gradient.
    saved = iter(ctx.saved_tensors)
    return *(next(saved) * grads[0][0] if on else None for on in ctx.wanted), *[None] * 5


_library.impl("linear_loss", _unfused, "CompositeImplicitAutograd")
torch.library.register_fake("ortbridge::linear_cross_entropy", _shapes, lib=_library)
torch.library.register_autograd(
    "ortbridge::linear_cross_entropy", _gradient, setup_context=_save, lib=_library
)
LINEAR_LOSS = torch.ops.ortbridge.linear_loss.default


@override(LINEAR_LOSS)
def _fused(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignored: int) -> Any:
    if not torch_internals.are_plain_tensors(x, weight, bias, target):
        return NotImplemented
    operands = x, weight, bias
    wanted = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in operands]
    return torch.ops.ortbridge.linear_cross_entropy(*operands, target, ignored, *wanted)[0].sum()

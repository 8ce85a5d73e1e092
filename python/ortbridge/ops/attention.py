"""Attention as one operator with a gradient, so that no matrix of scores is ever saved.

The operators take [batch, heads, length, width], and are lowered in ops/attention/attention.cpp.
Their implementations here serve where PyTorch has to run them.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ortbridge import torch_internals
from ortbridge.ops.overrides import override
from ortbridge.ops.random import dropout_factors
from ortbridge.ops.seeds import draw_seed

_ATEN = torch.ops.aten.scaled_dot_product_attention.default
_OPERANDS = "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seed"
_SETTINGS = "float dropout, bool causal, float? scale"
_library = torch.library.Library("ortbridge", "FRAGMENT")
_library.define(f"attention({_OPERANDS}, {_SETTINGS}) -> (Tensor output, Tensor statistics)")
_library.define(
    f"attention_backward({_OPERANDS}, {_SETTINGS}, Tensor gradient, Tensor output, "
    "Tensor statistics, bool mask_gradient) -> Tensor[]"
)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _by_position(like: Tensor, width: int) -> Tensor:
    batch, heads, length, _ = like.shape
    return like.new_empty(batch, length, heads, width).transpose(1, 2)


class _Plain:
    """The formula, with the scores written out."""

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        seed: Tensor | None,
        dropout: float,
        causal: bool,
        scale: float | None,
    ) -> None:
        self.group = query.shape[1] // max(key.shape[1], 1)
        self.query = _wide(query)
        self.key, self.value = (_wide(x).repeat_interleave(self.group, 1) for x in (key, value))
        self.scale = max(query.shape[3], 1) ** -0.5 if scale is None else scale
        scores = self.query @ self.key.mT * self.scale
        if mask is not None:
            scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
        if causal:
            scores = scores.where(torch.ones_like(scores, dtype=torch.bool).tril(), -math.inf)
        peak = scores.amax(3, keepdim=True)
        powers = (scores - peak).exp().masked_fill(peak == -math.inf, 0)
        inverse = powers.sum(3, keepdim=True).reciprocal().masked_fill(peak == -math.inf, 0)
        self.statistics = torch.cat([peak, inverse], 3)
        self.weights = powers * inverse
        self.kept = 1.0 if seed is None else dropout_factors(seed, scores.shape, dropout)


def _outputs(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    return _by_position(query, value.shape[3]), query.new_empty(*query.shape[:3], 2, dtype=wide)


def _gradients(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, *rest: Any) -> list[Tensor]:
    gradients = [_by_position(x, x.shape[3]) for x in (query, key, value)]
    return [*gradients, mask.new_empty(mask.shape)] if rest[-1] else gradients


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    plain = _Plain(*arguments)
    output = _outputs(*arguments)[0]
    return output.copy_((plain.weights * plain.kept) @ plain.value), plain.statistics.contiguous()


def _backward(*arguments: Any) -> list[Tensor]:
    plain, incoming = _Plain(*arguments[:8]), _wide(arguments[8])
    slopes = incoming @ plain.value.mT * plain.kept
    slopes = plain.weights * (slopes - (plain.weights * slopes).sum(3, keepdim=True))
    by_head = (slopes.mT @ plain.query * plain.scale, (plain.weights * plain.kept).mT @ incoming)
    gradients = _gradients(*arguments)
    gradients[0].copy_(slopes @ plain.key * plain.scale)
    for gradient, apart in zip(gradients[1:3], by_head, strict=True):
        gradient.copy_(apart.unflatten(1, (gradient.shape[1], plain.group)).sum(2))
    for of_mask in gradients[3:]:
        of_mask.copy_(slopes.sum_to_size(of_mask.shape))
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.settings = inputs[5:]


def _differentiate(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if gradient is None:
        return (None,) * 8
    *operands, output, statistics = ctx.saved_tensors
    of_mask = operands[3] is not None and ctx.needs_input_grad[3]
    gradients = torch.ops.ortbridge.attention_backward(
        *operands, *ctx.settings, gradient, output, statistics, of_mask
    )
    return (*gradients, *[None] * (8 - len(gradients)))


_library.impl("attention", _forward, "CompositeExplicitAutograd")
_library.impl("attention_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("ortbridge::attention", _outputs, lib=_library)
torch.library.register_fake("ortbridge::attention_backward", _gradients, lib=_library)
torch.library.register_autograd(
    "ortbridge::attention", _differentiate, setup_context=_save, lib=_library
)


def _with_four_axes(x: Tensor, leading: tuple[int, ...]) -> Tensor:
    """Joins `leading`, the axes before the heads, into one."""
    if x.dim() <= 3 or len(leading) <= 1:
        return x[(None,) * (4 - x.dim())] if x.dim() < 4 else x
    return x.expand(*leading, *x.shape[-3:]).flatten(0, -4)


@override(_ATEN)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Dynamo has already called the operator, so PyTorch has checked its arguments."""
    operands = (query, key, value)
    if not torch_internals.are_plain_tensors(*operands, attn_mask) or not query.is_floating_point():
        return NotImplemented
    if any(x.numel() == 0 for x in operands):
        return NotImplemented
    shared = -3 if enable_gqa else -2
    if enable_gqa and key.shape[-3] != value.shape[-3]:
        return NotImplemented
    stacked = torch.broadcast_shapes(*(x.shape[:shared] for x in operands))
    wide = [x.expand(*stacked, *x.shape[shared:]) for x in operands]
    shape = (*wide[0].shape[:-1], value.shape[-1])
    if attn_mask is not None and attn_mask.dim() > len(shape):
        return NotImplemented
    # Eager saves flags only as an addend, so they may be written later.
    mask = (
        attn_mask.clone() if attn_mask is not None and attn_mask.dtype == torch.bool else attn_mask
    )
    output, _ = torch.ops.ortbridge.attention(
        *(_with_four_axes(x, shape[:-3]) for x in wide),
        None if mask is None else _with_four_axes(mask, shape[:-3]),
        draw_seed(query.device) if dropout_p > 0 else None,
        dropout_p,
        is_causal,
        scale,
    )
    output = output.reshape(shape)
    # Nor does it save its result where it has no fused kernel.
    if output.requires_grad and (query.dim() != 4 or dropout_p > 0):
        output = output.clone()
    # Code that follows may view the result, so it needs the strides that PyTorch gives.
    if dropout_p > 0 and query.device.type == "cpu":
        return output.contiguous()
    with torch_internals.untraced(), torch.no_grad():
        traced = torch_internals.composite(_ATEN)(
            *operands, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    order = torch_internals.traced_dim_order(traced)
    return output.permute(order).contiguous().permute([order.index(d) for d in range(len(order))])

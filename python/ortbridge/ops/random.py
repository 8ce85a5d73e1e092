"""Dropout and uniform numbers as pure functions of a seed, so that autograd saves only the seed.

The functions here give, in PyTorch, the very bits of src/schema/random.h.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ortbridge import torch_internals
from ortbridge.ops.overrides import override
from ortbridge.ops.seeds import draw_seed

_INDEX_STEP, _FIRST_MULTIPLIER, _SECOND_MULTIPLIER = 0x61C88647, 0x21F0AAAD, 0x735A2D97
_LOW = 0xFFFFFFFF

_library = torch.library.Library("ortbridge", "FRAGMENT")
_library.define("uniform(Tensor seed, SymInt[] size) -> Tensor")
_library.define("dropout(Tensor x, Tensor seed, float p) -> Tensor")


def _mix(x: Tensor, key: Tensor | int) -> Tensor:
    x = (x ^ (x >> 16)) * _FIRST_MULTIPLIER & _LOW
    x = (x ^ (x >> 15) ^ key) * _SECOND_MULTIPLIER & _LOW
    return x ^ (x >> 15)


def uniform(seed: Tensor, size: Sequence[int]) -> Tensor:
    """float32 multiples of 2^-24 in [0, 1)."""
    low, high = seed & _LOW, (seed >> 32) & _LOW
    offset = _mix(_mix(low, _INDEX_STEP), high)
    key = _mix(_mix(high, _FIRST_MULTIPLIER) ^ offset, low)
    index = torch.arange(math.prod(size), device=seed.device)
    bits = _mix(
        ((index & _LOW) * _INDEX_STEP + offset) & _LOW, ((index >> 32) * _INDEX_STEP + key) & _LOW
    )
    return ((bits >> 8).to(torch.float32) * 2.0**-24).view(tuple(size))


def dropout_factors(seed: Tensor, size: Sequence[int], p: float) -> Tensor:
    """float32: 1 / (1 - p) for the elements that are kept, and 0 for the others."""
    return (uniform(seed, size) >= p).to(torch.float32) * (1 / (1 - p) if p < 1 else 0.0)


def _dropout(x: Tensor, seed: Tensor, p: float) -> Tensor:
    return torch.empty_like(x).copy_(x * dropout_factors(seed, x.shape, p))


def _save_seed(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: Tensor) -> None:
    _, seed, ctx.p = inputs
    ctx.save_for_backward(seed)


def _dropout_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return torch.ops.ortbridge.dropout(grad, *ctx.saved_tensors, ctx.p), None, None


_library.impl("uniform", uniform, "CompositeExplicitAutograd")
_library.impl("dropout", _dropout, "CompositeExplicitAutograd")
torch.library.register_fake(
    "ortbridge::uniform",
    lambda seed, size: seed.new_empty(size, dtype=torch.float32),
    lib=_library,
)
torch.library.register_fake("ortbridge::dropout", lambda x, *_: torch.empty_like(x), lib=_library)
torch.library.register_autograd(
    "ortbridge::dropout", _dropout_gradient, setup_context=_save_seed, lib=_library
)


@override(torch.ops.aten.dropout)
def _seeded_dropout(x: Tensor, p: float, train: bool) -> Any:
    # PyTorch draws nothing at either end of the range, and refuses what lies outside.
    if not (train and 0 < p < 1 and x.is_floating_point() and x.layout == torch.strided):
        return NotImplemented
    if not torch_internals.are_plain_tensors(x):
        return NotImplemented
    return torch.ops.ortbridge.dropout(x, draw_seed(x.device), float(p))


@override(torch.ops.aten.dropout_)
def _seeded_dropout_in_place(x: Tensor, p: float, train: bool) -> Any:
    result = _seeded_dropout(x, p, train)
    return result if result is NotImplemented else x.copy_(result)

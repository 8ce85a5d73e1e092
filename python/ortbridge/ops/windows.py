"""The windows that a short-time Fourier transform takes, as formulas."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ortbridge.torch_internals.user_operators import overloads_of

aten = torch.ops.aten

# Each takes the places from 0 at the window's start to 1 at its end, and its own parameters.


def _hamming(place: Tensor, alpha: float = 0.54, beta: float = 0.46) -> Tensor:
    return alpha - beta * torch.cos(2 * math.pi * place)


def _blackman(place: Tensor) -> Tensor:
    return _hamming(place, 0.42, 0.5) + 0.08 * torch.cos(4 * math.pi * place)


def _kaiser(place: Tensor, beta: float = 12.0) -> Tensor:
    return torch.i0(beta * (1 - (2 * place - 1).square()).sqrt()) / place.new_full((), beta).i0()


_SHAPES: dict[Any, Callable[..., Tensor]] = {
    aten.hann_window: lambda place: _hamming(place, 0.5, 0.5),
    aten.hamming_window: _hamming,
    aten.blackman_window: _blackman,
    aten.bartlett_window: lambda place: 1 - (2 * place - 1).abs(),
    aten.kaiser_window: _kaiser,
}


def _sampled(shape: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def window(length: int, periodic: bool = True, *parameters: float, **named: Any) -> Tensor:
        dtype, device = named.get("dtype") or torch.get_default_dtype(), named.get("device")
        if length <= 1:
            return torch.ones(length, dtype=dtype, device=device)
        steps = torch.arange(length, dtype=torch.float64, device=device)
        return shape(steps / (length if periodic else length - 1), *parameters).to(dtype)

    return window


WINDOWS = {
    op: _sampled(shape)
    for packet, shape in _SHAPES.items()
    for op in overloads_of(packet)
    if not str(op).endswith("out")
}

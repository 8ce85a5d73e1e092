"""Fourier transforms along the last axis, not normalized. A complex tensor is two real ones."""

from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("ortbridge", "FRAGMENT")
_library.define("fft(Tensor real, Tensor imaginary, bool inverse) -> (Tensor, Tensor)")
_library.define("rfft(Tensor real) -> (Tensor, Tensor)")
_library.define("irfft(Tensor real, Tensor imaginary, SymInt length) -> Tensor")


def _parts(z: Tensor) -> tuple[Tensor, Tensor]:
    return z.real.contiguous(), z.imag.contiguous()


def _fft(real: Tensor, imaginary: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
    z = torch.complex(real, imaginary)
    return _parts(torch.fft.ifft(z, norm="forward") if inverse else torch.fft.fft(z))


def _irfft(real: Tensor, imaginary: Tensor, length: int) -> Tensor:
    return torch.fft.irfft(torch.complex(real, imaginary), length, norm="forward").contiguous()


def _rows(like: Tensor, length: Any) -> Tensor:
    return like.new_empty((*like.shape[:-1], length))


for _name, _run, _shapes in (
    ("fft", _fft, lambda x, *_: (_rows(x, x.shape[-1]), _rows(x, x.shape[-1]))),
    (
        "rfft",
        lambda x: _parts(torch.fft.rfft(x)),
        lambda x: (_rows(x, x.shape[-1] // 2 + 1), _rows(x, x.shape[-1] // 2 + 1)),
    ),
    ("irfft", _irfft, lambda x, _, length: _rows(x, length)),
):
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ortbridge::{_name}", _shapes, lib=_library)

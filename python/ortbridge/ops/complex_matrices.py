"""Complex matrices as real ones, and the factorizations that must know of it.

LAPACK chooses pivots and reflectors by whole elements, so those have operators of their own.
"""

from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("ortbridge", "FRAGMENT")
# Each matrix is `stacked`, and `tau` is one such column.
_library.define("complex_lu(Tensor A, bool check_errors) -> (Tensor, Tensor, Tensor)")
_library.define("complex_geqrf(Tensor A) -> (Tensor, Tensor)")
_library.define("complex_reflect(Tensor A, Tensor tau, Tensor C, bool adjoint) -> Tensor")


def is_small(a: Tensor, iterates: bool = False) -> bool:
    """Whether twice its size is within the limits of ops/linalg/linalg.cpp, as far as is known."""
    return not all(isinstance(n, int) and n > (32 if iterates else 64) for n in a.shape[-2:])


def stacked(re: Tensor, im: Tensor) -> Tensor:
    """Each row of real parts, and below it the imaginary ones."""
    return torch.stack([re, im], -2).flatten(-3, -2)


def unstacked(x: Tensor) -> tuple[Tensor, ...]:
    return x.unflatten(-2, (x.shape[-2] // 2, 2)).unbind(-2)


def embedded(re: Tensor, im: Tensor) -> Tensor:
    """Each element is a rotation of 2 by 2. Products, inverses and spectra carry over."""
    return torch.stack([stacked(re, im), stacked(-im, re)], -1).flatten(-2)


def embedded_hermitian(re: Tensor, im: Tensor) -> Tensor:
    """For an operator that reads one triangle. Eager takes the diagonal as real."""
    return embedded(re, im.tril(-1) + im.triu(1))


def _whole(x: Tensor) -> Tensor:
    return torch.complex(*unstacked(x))


def _parts(z: Tensor) -> Tensor:
    return stacked(z.real, z.imag).contiguous()


def _lu(a: Tensor, check_errors: bool) -> tuple[Tensor, ...]:
    lu, pivots, info = torch.linalg.lu_factor_ex(_whole(a), check_errors=check_errors)
    return _parts(lu), pivots, info


def _geqrf(a: Tensor) -> tuple[Tensor, ...]:
    packed, tau = torch.geqrf(_whole(a))
    return _parts(packed), torch.view_as_real(tau).flatten(-2)


def _reflect(a: Tensor, tau: Tensor, c: Tensor, adjoint: bool) -> Tensor:
    others = _whole(c.expand(*a.shape[:-2], *c.shape[-2:]))
    return _parts(torch.ormqr(_whole(a), _whole(tau[..., None])[..., 0], others, True, adjoint))


def _steps(a: Tensor) -> Any:
    return torch.sym_min(a.shape[-2] // 2, a.shape[-1])


def _integers(a: Tensor, *item: Any) -> Tensor:
    return a.new_empty((*a.shape[:-2], *item), dtype=torch.int32)


for _name, _run, _shapes in (
    ("lu", _lu, lambda a, _: (a.new_empty(a.shape), _integers(a, _steps(a)), _integers(a))),
    (
        "geqrf",
        _geqrf,
        lambda a: (a.new_empty(a.shape), a.new_empty((*a.shape[:-2], 2 * _steps(a)))),
    ),
    ("reflect", _reflect, lambda a, tau, c, _: a.new_empty((*a.shape[:-2], *c.shape[-2:]))),
):
    _library.impl(f"complex_{_name}", _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ortbridge::complex_{_name}", _shapes, lib=_library)

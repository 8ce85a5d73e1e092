"""Linear algebra in the forms that the compiler can lower.

PyTorch checks a factorization with a separate operator that has an effect, which would cut the
graph in two. And while tracing it computes singular vectors and eigenvectors even if only the
values are wanted. Our vectors may differ from LAPACK's in sign, so they get operators of their own,
which serve only the gradients of the values: there the signs cancel.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ortbridge import torch_internals
from ortbridge.ops import complex_matrices
from ortbridge.ops.complex_matrices import embedded, embedded_hermitian
from ortbridge.ops.overrides import override
from ortbridge.torch_internals.substitutes import Substitute

aten = torch.ops.aten

_library = torch.library.Library("ortbridge", "FRAGMENT")


def _define_spectrum(name: str, compute: Any) -> Any:
    """An operator that gives S, U and Vh such that the gradient of S is U diag(grad) Vh."""

    def shapes(a: Tensor) -> tuple[Tensor, ...]:
        *batch, m, n = a.shape
        k = torch.sym_min(m, n)
        return tuple(a.new_empty((*batch, *item)) for item in [(k,), (m, k), (k, n)])

    def save(ctx: Any, inputs: object, output: tuple[Tensor, ...]) -> None:
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*output[1:])

    def gradient(ctx: Any, grad: Tensor, *_: Tensor) -> Tensor:
        u, vh = ctx.saved_tensors
        return (u * grad.unsqueeze(-2)) @ vh

    def run(a: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.clone(memory_format=torch.contiguous_format) for x in compute(a))

    _library.define(f"{name}(Tensor A) -> (Tensor, Tensor, Tensor)")
    _library.impl(name, run, "CompositeExplicitAutograd")
    op = getattr(torch.ops.ortbridge, name).default
    torch.library.register_fake(op, shapes, lib=_library)
    torch.library.register_autograd(op, gradient, setup_context=save, lib=_library)
    return op


def _svd(a: Tensor) -> tuple[Tensor, ...]:
    u, s, vh = torch.linalg.svd(a, full_matrices=False)
    return s, u, vh


def _eigh(a: Tensor) -> tuple[Tensor, ...]:
    values, vectors = torch.linalg.eigh(a)
    return values, vectors, vectors.mT


_SINGULAR_VALUES = _define_spectrum("singular_values", _svd)
_EIGENVALUES = _define_spectrum("symmetric_eigenvalues", _eigh)


def _is_real(a: Tensor) -> bool:
    is_matrix = a.dtype in (torch.float32, torch.float64) and a.dim() >= 2
    return is_matrix and a.is_cpu and torch_internals.are_plain_tensors(a)


def _is_small_and_complex(a: Tensor) -> bool:
    return a.is_complex() and _is_real(a.real) and complex_matrices.is_small(a, iterates=True)


def _once_each(values: Tensor) -> Tensor:
    """An embedded matrix has each value twice. The gradient of their mean is that of the one."""
    return values.unflatten(-1, (values.shape[-1] // 2, 2)).mean(-1)


def _needs_gradient(a: Tensor) -> bool:
    return a.requires_grad and torch.is_grad_enabled()


@override(aten.linalg_svdvals)
def _svdvals(a: Tensor, *, driver: str | None = None) -> Any:
    if _is_small_and_complex(a) and driver is None:
        return _once_each(_svdvals(embedded(a.real, a.imag)))
    if not _is_real(a) or driver is not None:
        return NotImplemented
    return _SINGULAR_VALUES(a)[0] if _needs_gradient(a) else aten._linalg_svd(a, False, False)[1]


@override(aten.linalg_eigvalsh)
def _eigvalsh(a: Tensor, uplo: str = "L") -> Any:
    if _is_small_and_complex(a) and uplo.upper() in ("L", "U"):
        return _once_each(_eigvalsh(embedded_hermitian(a.real, a.imag), uplo))
    if not _is_real(a):
        return NotImplemented
    if not _needs_gradient(a):
        return aten._linalg_eigh(a, uplo, False)[0]
    return _EIGENVALUES(a if uplo.upper() == "L" else a.mT)[0]


@override(aten.linalg_cholesky)
def _cholesky(a: Tensor, *, upper: bool = False) -> Any:
    return aten.linalg_cholesky_ex(a, upper=upper, check_errors=True)[0]


@override(aten.linalg_inv)
def _inv(a: Tensor) -> Any:
    return aten.linalg_inv_ex(a, check_errors=True)[0]


@override(aten.linalg_tensorinv)
def _tensorinv(a: Tensor, ind: int = 2) -> Any:
    rows, columns = a.shape[:ind], a.shape[ind:]
    if ind <= 0 or (size := math.prod(rows)) != math.prod(columns):
        return NotImplemented
    return _inv(a.reshape(size, size)).reshape(*columns, *rows)


@override(aten.linalg_lu_factor)
def _lu_factor(a: Tensor, *, pivot: bool = True) -> Any:
    return aten.linalg_lu_factor_ex(a, pivot=pivot, check_errors=True)[:2]


@override(aten.linalg_solve)
def _solve(a: Tensor, b: Tensor, *, left: bool = True) -> Any:
    return aten.linalg_solve_ex(a, b, left=left, check_errors=True)[0]


@override(aten.linalg_solve_ex)
def _solve_ex(a: Tensor, b: Tensor, **flags: bool) -> Any:
    """For a row-major matrix, torch 2.10's gradient counts on factors of the transpose."""
    if not _is_real(a) or not (_needs_gradient(a) or _needs_gradient(b)):
        return NotImplemented
    solution, _, _, info = aten._linalg_solve_ex(a.mT.contiguous().mT, b, **flags)
    return solution, info


def _product_of_reflectors(input: Tensor, tau: Tensor) -> Tensor:
    """PyTorch's gradient inverts each reflector, which magnifies any rounding on the way."""
    wide = torch.complex128
    return torch.linalg.householder_product(input.to(wide), tau.to(wide)).to(input.dtype)


def _are_narrow_and_complex(**operands: Any) -> bool:
    return all(getattr(x, "dtype", None) == torch.complex64 and x.is_cpu for x in operands.values())


SUBSTITUTES = {
    torch.linalg.householder_product: Substitute(_product_of_reflectors, _are_narrow_and_complex)
}

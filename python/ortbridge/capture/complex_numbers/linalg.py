"""Rules for complex linear algebra, on the real kernels."""

import functools
from typing import Any

import torch
from torch import Tensor

from ortbridge.capture.complex_numbers import pairs
from ortbridge.capture.complex_numbers.pairs import Pair
from ortbridge.capture.complex_numbers.rules import Call, Rule, rule
from ortbridge.ops.complex_matrices import (
    embedded,
    embedded_hermitian,
    is_small,
    stacked,
    unstacked,
)

aten, ours = torch.ops.aten, torch.ops.ortbridge


def _if_small(names: str, matrix: str, iterates: bool = False) -> Any:
    """A large matrix stays with LAPACK, as it is. So does a call that asks for no pivots."""

    def register(function: Rule) -> Rule:
        @rule(names)
        @functools.wraps(function)
        def checked(call: Call) -> Any:
            is_served = is_small(call[matrix].re, iterates) and call["pivot"] is not False
            return function(call) if is_served else NotImplemented

        return function

    return register


def _embedded(z: Pair) -> Tensor:
    return embedded(z.re, z.im)


def _extracted(x: Tensor) -> Pair:
    return Pair(*unstacked(x[..., ::2]))


def _stacked(z: Pair) -> Tensor:
    return stacked(z.re, z.im)


def _transposed(z: Pair) -> Pair:
    return z.map(lambda part: part.mT)


def _adjoint(z: Pair, wanted: bool = True) -> Pair:
    return _transposed(z).conj() if wanted else z


def _diagonal(z: Pair) -> Pair:
    return z.map(lambda part: part.diagonal(0, -2, -1))


def _with_real_diagonal(z: Pair) -> Tensor:
    return embedded_hermitian(z.re, z.im)


@rule("linalg_inv_ex")
def _inverse(call: Call) -> Any:
    found, zero_pivot = call.again(A=_embedded(call["A"]))
    return _extracted(found), (zero_pivot + 1) // 2


@_if_small("linalg_matrix_exp", "self", iterates=True)
def _exponential(call: Call) -> Pair:
    return _extracted(call.again(self=_embedded(call["self"])))


@_if_small("linalg_pinv.atol_rtol_tensor", "self", iterates=True)
def _pseudo_inverse(call: Call) -> Pair:
    z, atol, rtol = call["self"], call["atol"], call["rtol"]
    if rtol is None:
        # The default goes by the size, which is about to be doubled.
        rtol = z.re.new_full((), torch.sym_max(*z.re.shape[-2:])) * torch.finfo(z.re.dtype).eps
        rtol = rtol if atol is None else torch.where(atol > 0, 0, rtol)
    real = _with_real_diagonal(z) if call["hermitian"] else _embedded(z)
    return _extracted(call.again(self=real, rtol=rtol))


@_if_small("_linalg_svd", "A", iterates=True)
def _singular_values(call: Call) -> Any:
    if call["compute_uv"]:
        return NotImplemented
    u, values, vh = call.again(A=_embedded(call["A"]))
    return Pair(u), values[..., ::2], Pair(vh)


@_if_small("linalg_cholesky_ex", "self")
def _cholesky_with_status(call: Call) -> Any:
    factor, failed = call.again(self=_with_real_diagonal(call["self"]))
    return _extracted(factor), (failed + 1) // 2


@_if_small("cholesky cholesky_inverse", "self")
def _cholesky(call: Call) -> Pair:
    return _extracted(call.again(self=_with_real_diagonal(call["self"])))


def _solved(a: Pair, b: Pair, upper: bool, unit: bool = False, left: bool = True) -> Pair:
    """An embedded triangle is one only if its diagonal is real, so the rows are scaled first."""
    if not left:
        return _transposed(_solved(_transposed(a), _transposed(b), not upper, unit))
    a, b = a.map(Tensor.double), b.map(Tensor.double)
    if not unit:
        diagonal = _diagonal(a).map(lambda part: part[..., None])
        a, b = a / diagonal, b / diagonal
    inner = _embedded(a.map(lambda part: part.triu(1) if upper else part.tril(-1)))
    x = aten.linalg_solve_triangular(inner, _stacked(b), upper=upper, unitriangular=True)
    return Pair(*unstacked(x))


@_if_small("linalg_solve_triangular", "self")
def _solve_triangular(call: Call) -> Pair:
    return _solved(call["self"], call.pair("B"), call["upper"], call["unitriangular"], call["left"])


@_if_small("triangular_solve", "A")
def _triangular_solve(call: Call) -> Any:
    a = _transposed(call["A"]) if call["transpose"] else call["A"]
    x = _solved(a, call["self"], call["upper"] != call["transpose"], call["unitriangular"])
    return x, call["A"].map(lambda part: part.expand(*x.re.shape[:-2], -1, -1))


@_if_small("cholesky_solve", "input2")
def _cholesky_solve(call: Call) -> Pair:
    lower = _adjoint(call["input2"], call["upper"])
    return _solved(_adjoint(lower), _solved(lower, call["self"], upper=False), upper=True)


@_if_small("linalg_lu_factor_ex", "A")
def _lu_factor(call: Call) -> tuple[Pair, Tensor, Tensor]:
    lu, pivots, failed = ours.complex_lu(_stacked(call["A"]), bool(call["check_errors"]))
    return Pair(*unstacked(lu)), pivots, failed


def _unpacked(lu: Pair, pivots: Tensor, data: bool = True, order: bool = True) -> tuple[Pair, ...]:
    permutation, lower, upper = aten.lu_unpack(lu.re, pivots, data, order)
    if not data:
        return Pair(permutation), Pair(lower), Pair(upper)
    steps = lower.shape[-1]
    below, above = lu.im.narrow(-1, 0, steps).tril(-1), lu.im.narrow(-2, 0, steps).triu()
    return Pair(permutation), Pair(lower, below), Pair(upper, above)


@_if_small("lu_unpack", "LU_data")
def _lu_unpack(call: Call) -> Any:
    return _unpacked(call["LU_data"], call["LU_pivots"], call["unpack_data"], call["unpack_pivots"])


@_if_small("linalg_lu", "A")
def _lu(call: Call) -> Any:
    return _unpacked(*_lu_factor(call)[:2])


def _solved_by_lu(lu: Pair, pivots: Tensor, b: Pair, left: bool, adjoint: bool = False) -> Pair:
    if not left:
        return _adjoint(_solved_by_lu(lu, pivots, _adjoint(b), True, not adjoint))
    order = aten.lu_unpack(lu.re, pivots, False, True)[0]
    if not adjoint:
        permuted = b.map(lambda part: order.mT @ part)
        return _solved(lu, _solved(lu, permuted, upper=False, unit=True), upper=True)
    x = _solved(_adjoint(lu), _solved(_adjoint(lu), b, upper=False), upper=True, unit=True)
    return x.map(lambda part: order @ part.to(order.dtype))


@_if_small("linalg_lu_solve", "LU")
def _lu_solve(call: Call) -> Pair:
    return _solved_by_lu(call["LU"], call["pivots"], call["B"], call["left"], call["adjoint"])


@_if_small("_linalg_solve_ex", "A")
def _solve(call: Call) -> Any:
    (lu, pivots, failed), b = _lu_factor(call), call["B"]
    is_vector = b.re.dim() == 1 or b.re.shape == lu.re.shape[:-1]
    columns = b.map(lambda part: part[..., None]) if is_vector else b
    x = _solved_by_lu(lu, pivots, columns, call["left"])
    return x.map(lambda part: part[..., 0]) if is_vector else x, lu, pivots, failed


@_if_small("_linalg_det _linalg_slogdet", "A")
def _determinant(call: Call) -> Any:
    lu, pivots, _ = _lu_factor(call)
    factors = _diagonal(lu).map(Tensor.double)
    stays = pivots == torch.arange(1, pivots.shape[-1] + 1, device=pivots.device)
    turn = pairs.polar(torch.where(stays, 1.0, -1.0).prod(-1), factors.angle().sum(-1))
    if call.op.overloadpacket is aten._linalg_det:
        return turn * factors.abs().prod(-1), lu, pivots
    return turn * factors.is_nonzero().all(-1), factors.abs().log().sum(-1), lu, pivots


def _reflectors(a: Pair) -> tuple[Pair, Pair]:
    packed, tau = ours.complex_geqrf(_stacked(a))
    return Pair(*unstacked(packed)), Pair(tau[..., ::2], tau[..., 1::2])


def _reflected(a: Pair, tau: Pair, c: Pair, adjoint: bool = False) -> Pair:
    taus = torch.stack([tau.re, tau.im], -1).flatten(-2)
    return Pair(*unstacked(ours.complex_reflect(_stacked(a), taus, _stacked(c), adjoint)))


def _columns_of_q(a: Pair, tau: Pair, count: int) -> Pair:
    identity = torch.eye(a.re.shape[-2], count, dtype=a.re.dtype, device=a.re.device)
    return _reflected(a, tau, Pair(identity))


_if_small("geqrf", "self")(lambda call: _reflectors(call["self"]))
_if_small("linalg_householder_product", "input")(
    lambda call: _columns_of_q(call["input"], call["tau"], call["input"].re.shape[-1])
)


@_if_small("linalg_qr", "A")
def _qr(call: Call) -> Any:
    packed, tau = _reflectors(call["A"])
    rank = packed.re.shape[-2] if call["mode"] == "complete" else tau.re.shape[-1]
    q = Pair(tau.re.new_empty(0)) if call["mode"] == "r" else _columns_of_q(packed, tau, rank)
    return q, packed.map(lambda part: part.narrow(-2, 0, rank).triu())


@_if_small("ormqr", "self")
def _product_with_q(call: Call) -> Pair:
    turned = not call["left"]
    c = _adjoint(call["input3"], turned)
    return _adjoint(
        _reflected(call["self"], call["input2"], c, call["transpose"] != turned), turned
    )

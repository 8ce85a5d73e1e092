"""Operators that only a trace of CUDA tensors holds, in terms of those that have lowerings."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_BILINEAR, _ZEROS = 0, 0


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _gates(x: Tensor, bias: Tensor | None, count: int) -> tuple[Tensor, ...]:
    return (_wide(x) if bias is None else _wide(x) + bias).chunk(count, 1)


def _like(model: Tensor, *results: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.to(model.dtype).contiguous() for x in results)


def _lstm_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The last result is the four gates, for the gradient."""
    i, f, g, o = map(
        torch.add, _gates(from_input, input_bias, 4), _gates(from_hidden, hidden_bias, 4)
    )
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    new_cell = f * cell + i * g
    return _like(cell, o * new_cell.tanh(), new_cell, torch.cat([i, f, g, o], 1))


def _lstm_cell_backward(
    of_hidden: Tensor | None,
    of_cell: Tensor | None,
    cell: Tensor,
    new_cell: Tensor,
    gates: Tensor,
    has_bias: bool,
) -> tuple[Tensor | None, ...]:
    if of_hidden is None and of_cell is None:
        return None, None, None
    i, f, g, o = _gates(gates, None, 4)
    squashed = _wide(new_cell).tanh()
    dh, dc = (torch.zeros_like(i) if x is None else _wide(x) for x in (of_hidden, of_cell))
    dc = dc + dh * o * (1 - squashed * squashed)
    parts = [dc * g * i * (1 - i), dc * cell * f * (1 - f), dc * i * (1 - g * g)]
    of_gates, of_old = _like(cell, torch.cat([*parts, dh * squashed * o * (1 - o)], 1), dc * f)
    return of_gates, of_old, of_gates.sum(0) if has_bias else None


def _gru_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The last result is what the gradient needs."""
    (ir, iz, candidate), (hr, hz, hn) = (
        _gates(from_input, input_bias, 3),
        _gates(from_hidden, hidden_bias, 3),
    )
    r, z = (ir + hr).sigmoid(), (iz + hz).sigmoid()
    n = (candidate + r * hn).tanh()
    return _like(hidden, n + z * (hidden - n), torch.cat([r, z, n, _wide(hidden), hn], 1))


def _gru_cell_backward(of_new: Tensor, saved: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    r, z, n, hidden, hn = _gates(saved, None, 5)
    dn = of_new * (1 - z) * (1 - n * n)
    shared = [dn * hn * r * (1 - r), of_new * (hidden - n) * z * (1 - z)]
    of_input, of_hidden, of_old = _like(
        saved, torch.cat([*shared, dn], 1), torch.cat([*shared, dn * r], 1), of_new * z
    )
    of_biases = (of_input.sum(0), of_hidden.sum(0)) if has_bias else (None, None)
    return of_input, of_hidden, of_old, *of_biases


def _grid_sampler(x: Tensor, grid: Tensor) -> Tensor:
    return aten.grid_sampler_2d(x, grid, _BILINEAR, _ZEROS, True)


def _grid_sampler_backward(x: Tensor, grid: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    return aten.grid_sampler_2d_backward(gradient, x, grid, _BILINEAR, _ZEROS, True, [True, True])


CUDA_ONLY: dict[Any, Callable[..., Any]] = {
    aten._thnn_fused_lstm_cell.default: _lstm_cell,
    aten._thnn_fused_lstm_cell_backward_impl.default: _lstm_cell_backward,
    aten._thnn_fused_gru_cell.default: _gru_cell,
    aten._thnn_fused_gru_cell_backward.default: _gru_cell_backward,
    aten.cudnn_grid_sampler.default: _grid_sampler,
    aten.cudnn_grid_sampler_backward.default: _grid_sampler_backward,
}

"""The recurrent kernels step by step, for where PyTorch has to run our operators.

src/kernels/recurrent says what the operands are.
"""

import torch
from torch import Tensor

# How many times the hidden size a step keeps for its gradient.
SAVED_WIDTHS = {"lstm": 5, "gru": 4, "tanh": 0, "relu": 0}


def wide_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _steps(rows: Tensor, batch_sizes: Tensor | None) -> list[Tensor]:
    return list(rows.unbind() if batch_sizes is None else rows.split(batch_sizes.tolist()))


def _times(count: int, backwards: bool) -> range:
    return range(count - 1, -1, -1) if backwards else range(count)


def _step(cell: str, gates: Tensor, hidden: Tensor, state: Tensor) -> list[Tensor]:
    """Updates `state`, and gives what is saved."""
    if cell == "lstm":
        i, f, g, o = (gates + hidden).chunk(4, 1)
        i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
        state[1] = f * state[1] + i * g
        state[0] = o * state[1].tanh()
        return [i, f, g, o, state[1]]
    if cell == "gru":
        r, z, _ = (gates + hidden).sigmoid().chunk(3, 1)
        share = hidden.chunk(3, 1)[2]
        n = (gates.chunk(3, 1)[2] + r * share).tanh()
        state[0] = (state[0] - n) * z + n
        return [r, z, n, share]
    state[0] = (gates + hidden).tanh() if cell == "tanh" else (gates + hidden).relu()
    return []


def forward(
    cell: str,
    x: Tensor,
    start: Tensor,
    batch_sizes: Tensor | None,
    weights: list[Tensor],
    biases: list[Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    wide, directions, units = wide_dtype(x), start.shape[1], start.shape[3]
    end = start.to(wide, memory_format=torch.contiguous_format, copy=True)
    y = x.new_empty(*x.shape[:-1], directions, units)
    saved = end.new_empty(directions, *x.shape[:-1], SAVED_WIDTHS[cell] * units)

    def linear(rows: Tensor, index: int) -> Tensor:
        bias = biases[index].to(wide) if biases else None
        return torch.nn.functional.linear(rows.to(wide), weights[index].to(wide), bias)

    for d in range(directions):
        gates, ys, kept = (_steps(t, batch_sizes) for t in (linear(x, 2 * d), y, saved[d]))
        for time in _times(len(gates), d == 1):
            state = end[:, d, : len(gates[time])]
            if parts := _step(cell, gates[time], linear(state[0], 2 * d + 1), state):
                kept[time].copy_(torch.cat(parts, 1))
            ys[time][:, d] = state[0]
    return y.flatten(-2), end.to(x.dtype), saved


def _step_back(
    cell: str, y: Tensor, saved: Tensor, before: Tensor, dy: Tensor, dstate: Tensor
) -> tuple[Tensor, Tensor]:
    """Updates `dstate`, but for what passes through the weight. Gives both shares' gradients."""
    dh = dy + dstate[0]
    dstate[0] = 0
    if cell == "lstm":
        i, f, g, o, c = saved.chunk(5, 1)
        dc = dstate[1] + dh * o * (1 - c.tanh() ** 2)
        dstate[1] = dc * f
        di, df, do = dc * g * i * (1 - i), dc * before[1] * f * (1 - f), dh * c.tanh() * o * (1 - o)
        gates = torch.cat([di, df, dc * i * (1 - g * g), do], 1)
        return gates, gates
    if cell == "gru":
        r, z, n, share = saved.chunk(4, 1)
        dn = dh * (1 - z) * (1 - n * n)
        dr, dz = dn * share * r * (1 - r), dh * (before[0] - n) * z * (1 - z)
        dstate[0] = dh * z
        return torch.cat([dr, dz, dn], 1), torch.cat([dr, dz, dn * r], 1)
    gates = dh * (1 - y * y) if cell == "tanh" else dh.masked_fill(y <= 0, 0)
    return gates, gates


def backward(
    cell: str,
    start: Tensor,
    batch_sizes: Tensor | None,
    y: Tensor,
    saved: Tensor,
    dy: Tensor,
    dend: Tensor,
    weights: list[Tensor],
) -> list[Tensor]:
    wide, units = saved.dtype, start.shape[3]
    dstart = dend.to(wide, memory_format=torch.contiguous_format, copy=True)
    previous = saved.new_empty(*saved.shape[:-1], units)
    dgates, dhidden = (saved.new_empty(*saved.shape[:-1], len(weights[0])) for _ in range(2))
    for d, weight in enumerate(weights):
        sides = [t.narrow(-1, d * units, units).to(wide) for t in (y, dy)]
        ys, dys, kept, earlier, of_gates, of_hidden = (
            _steps(t, batch_sizes) for t in (*sides, saved[d], previous[d], dgates[d], dhidden[d])
        )
        for time in _times(len(ys), d == 0):
            count, last = len(ys[time]), time + (1 if d else -1)
            before, dstate = start[:, d, :count].to(wide, copy=True), dstart[:, d, :count]
            if 0 <= last < len(ys):
                begun = min(count, len(ys[last]))
                before[0, :begun] = ys[last][:begun]
                if cell == "lstm":
                    before[1, :begun] = kept[last][:begun, 4 * units :]
            shares = _step_back(cell, ys[time], kept[time], before, dys[time], dstate)
            dstate[0] += shares[1] @ weight.to(wide)
            earlier[time].copy_(before[0])
            of_gates[time].copy_(shares[0])
            of_hidden[time].copy_(shares[1])
    results = [dstart, previous, dgates, dhidden][: 4 if cell == "gru" else 3]
    return [x.to(y.dtype) for x in results]

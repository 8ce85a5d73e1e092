"""A recurrent layer as one operator with a gradient, so that one graph serves every length.

The operators are lowered in ops/recurrent/recurrent.cpp. Sequences are [steps, batch, width], or
packed. `weights` and `biases` hold the input's and the hidden state's, for each direction in turn.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ortbridge import torch_internals
from ortbridge.ops import projected_lstm, recurrent_autocast, recurrent_steps
from ortbridge.ops.overrides import override, overrides_installed

aten = torch.ops.aten
_CELLS = {aten.lstm: "lstm", aten.gru: "gru", aten.rnn_tanh: "tanh", aten.rnn_relu: "relu"}

_library = torch.library.Library("ortbridge", "FRAGMENT")
# `batch_first` says only how x lies in memory.
_library.define(
    "recurrent(str cell, Tensor x, Tensor start, Tensor? batch_sizes, Tensor[] weights, "
    "Tensor[] biases, bool batch_first, bool saves) -> (Tensor y, Tensor end, Tensor saved)"
)
_library.define(
    "recurrent_backward(str cell, Tensor start, Tensor? batch_sizes, Tensor y, Tensor saved, "
    "Tensor dy, Tensor dend, Tensor[] weights) -> Tensor[]"
)


def _outputs(cell: str, x: Tensor, start: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    _, directions, _, units = start.shape
    saved = (directions, *x.shape[:-1], recurrent_steps.SAVED_WIDTHS[cell] * units)
    return (
        x.new_empty(*x.shape[:-1], directions * units),
        x.new_empty(start.shape),
        x.new_empty(saved if rest[-1] else (0,), dtype=recurrent_steps.wide_dtype(x)),
    )


def _gradients(cell: str, start: Tensor, _: Any, y: Tensor, *rest: Any) -> list[Tensor]:
    units, gates = start.shape[3], rest[-1][0].shape[0]
    widths = [units, gates, gates] if cell == "gru" else [units, gates]
    by_direction = (y.new_empty(start.shape[1], *y.shape[:-1], width) for width in widths)
    return [y.new_empty(start.shape), *by_direction]


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    y, end, saved = recurrent_steps.forward(*arguments[:-2])
    return y, end, saved if arguments[-1] else saved.new_empty(0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.cell, x, start, batch_sizes, weights, biases, *_ = inputs
    ctx.has_biases = bool(biases)
    ctx.save_for_backward(x, start, batch_sizes, output[0], output[2], *weights)
    ctx.mark_non_differentiable(output[2])


def _differentiate(ctx: Any, dy: Tensor, dend: Tensor, _: Tensor) -> tuple[Any, ...]:
    x, start, batch_sizes, y, saved, *weights = ctx.saved_tensors
    dstart, previous, *shares = torch.ops.ortbridge.recurrent_backward(
        ctx.cell, start, batch_sizes, y, saved, dy, dend, weights[1::2]
    )
    rows = x.flatten(0, -2)
    dx, dweights, dbiases = None, [], []
    for d in range(start.shape[1]):
        dgates, dhidden = (share[d].flatten(0, -2) for share in (shares[0], shares[-1]))
        dx = dgates @ weights[0] if dx is None else torch.addmm(dx, dgates, weights[2 * d])
        dweights += [dgates.mT @ rows, dhidden.mT @ previous[d].flatten(0, -2)]
        if ctx.has_biases:
            dbiases += [dgates.sum(0), dhidden.sum(0)]
    assert dx is not None
    return None, dx.view(x.shape), dstart, None, dweights, dbiases, None, None


_library.impl("recurrent", _forward, "CompositeExplicitAutograd")
_library.impl("recurrent_backward", recurrent_steps.backward, "CompositeExplicitAutograd")
torch.library.register_fake("ortbridge::recurrent", _outputs, lib=_library)
torch.library.register_fake("ortbridge::recurrent_backward", _gradients, lib=_library)
torch.library.register_autograd(
    "ortbridge::recurrent", _differentiate, setup_context=_save, lib=_library
)


def _are_served(tensors: Sequence[Tensor]) -> bool:
    first = tensors[0]
    return (
        first.is_floating_point()
        and all(x.device.type == "cpu" and x.dtype == first.dtype for x in tensors)
        and torch_internals.are_plain_tensors(*tensors)
    )


def serves(module: nn.RNNBase) -> bool:
    """Whether the module's calls become our operator. Otherwise tracing would unroll them."""
    weights = list(module.parameters())
    pays = module.proj_size == 0 or projected_lstm.pays(module.hidden_size, module.proj_size)
    return pays and bool(weights) and _are_served(weights)


def _fit(
    cell: str, x: Tensor, states: list[Tensor], layers: list[list[Tensor]], directions: int
) -> bool:
    """What does not is left to PyTorch, which has the errors for it."""
    if any(state.dim() != 3 or state.shape[:2] != states[0].shape[:2] for state in states):
        return False
    (count, batch, shown), units = states[0].shape, states[-1].shape[2]
    if count != len(layers) or (x.dim() == 3 and (x.shape[0] == 0 or x.shape[1] != batch)):
        return False
    if shown != units and not projected_lstm.pays(units, shown):
        return False
    gates = {"lstm": 4, "gru": 3}.get(cell, 1) * units
    for index, parameters in enumerate(layers):
        width = x.shape[-1] if index < directions else directions * shown
        biases = [(gates,)] * (len(parameters) // 4 * 2)
        shapes = [
            (gates, width),
            (gates, shown),
            *biases,
            *[(shown, units)] * (len(parameters) % 2),
        ]
        if [p.shape for p in parameters] != shapes:
            return False
    return len(states) == (2 if cell == "lstm" else 1)


def _layer(
    cell: str,
    x: Tensor,
    states: list[Tensor],
    batch_sizes: Tensor | None,
    directions: list[list[Tensor]],
    batch_first: bool,
) -> tuple[Tensor, list[Tensor]]:
    if len(directions[0]) % 2:
        x, plain = projected_lstm.as_plain(x, states[0], batch_sizes, directions)
        start = [torch.zeros_like(states[1]), states[1]]
        y, (hidden, last_cell) = _layer(cell, x, start, batch_sizes, plain, False)
        y, hidden = projected_lstm.projected(y, hidden, directions)
        return y, [hidden, last_cell]
    weights = [p for parameters in directions for p in parameters[:2]]
    biases = [p for parameters in directions for p in parameters[2:]]
    operands = (x, *states, *weights, *biases)
    saves = torch.is_grad_enabled() and any(operand.requires_grad for operand in operands)
    y, end, _ = torch.ops.ortbridge.recurrent(
        cell, x, torch.stack(states), batch_sizes, weights, biases, batch_first, saves
    )
    return y, [end[i] for i in range(len(states))]


def _network(
    cell: str,
    x: Tensor,
    batch_sizes: Tensor | None,
    states: list[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool = False,
    rounded: Callable[[Tensor], Tensor] = lambda operand: operand,
) -> Any:
    directions, each = 2 if bidirectional else 1, 4 if has_biases else 2
    each += bool(states[0].shape[2:] != states[-1].shape[2:])
    if (
        x.dim() != (3 if batch_sizes is None else 2)
        or len(params) != num_layers * directions * each
    ):
        return NotImplemented
    x = x.transpose(0, 1) if batch_first else x
    parameters = [list(params[i : i + each]) for i in range(0, len(params), each)]
    if not _are_served([x, *states, *params]) or not _fit(cell, x, states, parameters, directions):
        return NotImplemented
    ends = []
    for first in range(0, len(parameters), directions):
        if first and train and dropout:
            x = torch.dropout(x, dropout, True)
        own = slice(first, first + directions)
        start = [state[own] for state in states]
        weights = [[*map(rounded, some[:2]), *some[2:]] for some in parameters[own]]
        x, end = _layer(cell, rounded(x), start, batch_sizes, weights, batch_first and not first)
        ends.append(end)
    # We save y and eager does not, so code that follows may write to the result.
    x = x.clone() if x.requires_grad else x
    last = (torch.cat([end[i] for end in ends]) for i in range(len(states)))
    return x.transpose(0, 1) if batch_first else x, *last


def _packed_network(
    cell: str, x: Tensor, batch_sizes: Tensor | None, hx: Any, params: Sequence[Tensor], *rest: Any
) -> Any:
    states = [hx] if isinstance(hx, Tensor) else list(hx)
    operands: Any = cell, x, batch_sizes, states, params, *rest
    if recurrent_autocast.applies([x, *states, *params]):
        return recurrent_autocast.in_float32(_network, *operands)
    return _network(*operands)


def _padded_network(cell: str, x: Tensor, *rest: Any) -> Any:
    return _packed_network(cell, x, None, *rest)


for _op, _cell in _CELLS.items():
    override(_op.input)(functools.partial(_padded_network, _cell))
    override(_op.data)(functools.partial(_packed_network, _cell))


def traced_whole() -> contextlib.AbstractContextManager[None]:
    """For Dynamo and torch.export, which would unroll to learn a shape, and so fix the length."""
    return overrides_installed(lambda op: op.overloadpacket in _CELLS)

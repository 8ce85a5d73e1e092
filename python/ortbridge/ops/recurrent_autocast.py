"""Recurrent layers under autocast. The products' operands are narrow, and the states are float32.

The results' dtypes depend on the cell, the packing and the library that eager picks.
So eager is asked for them.
"""

import concurrent.futures
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ortbridge import torch_internals

_GATES = {"lstm": 4, "gru": 3}
_FUNCTIONS = {"lstm": torch.lstm, "gru": torch.gru, "tanh": torch.rnn_tanh, "relu": torch.rnn_relu}


def applies(tensors: Sequence[Tensor]) -> bool:
    """Autocast leaves float64 alone."""
    are_cast = (x.is_floating_point() and x.dtype != torch.float64 for x in tensors)
    return torch.is_autocast_enabled("cpu") and all(are_cast)


def in_float32(
    network: Callable[..., Any],
    cell: str,
    x: Tensor,
    batch_sizes: Tensor | None,
    states: list[Tensor],
    params: Sequence[Tensor],
    *settings: Any,
) -> Any:
    """`network` takes the arguments that follow it, and `rounded` for the products' operands."""
    low = torch.get_autocast_dtype("cpu")
    with torch_internals.autocast_disabled():
        wide = ([t.float() for t in tensors] for tensors in (states, params))
        results = network(
            cell, x.float(), batch_sizes, *wide, *settings, rounded=lambda t: t.to(low).float()
        )
    if results is NotImplemented:
        return results
    projects = bool(states[0].shape[2] != states[-1].shape[2])
    dtypes = [t.dtype for t in (x, params[0], *states)]
    question = cell, batch_sizes is not None, projects, dtypes
    # A new thread has none of tracing's state.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        wanted = thread.submit(_eagers_dtypes, *question, low, torch.is_grad_enabled()).result()
    return tuple(y.to(dtype) for y, dtype in zip(results, wanted, strict=True))


def _eagers_dtypes(
    cell: str, packed: bool, projects: bool, dtypes: list[torch.dtype], low: torch.dtype, grad: bool
) -> list[torch.dtype]:
    """From a layer of two units. Eager treats packed sequences of one length as padded ones."""
    of_input, of_weights, *of_states = dtypes
    shown, gates = 1 if projects else 2, 2 * _GATES.get(cell, 1)
    shapes = [(gates, 1), (gates, shown), *[(shown, 2)] * projects]
    weights = [torch.zeros(shape, dtype=of_weights) for shape in shapes]
    states = [torch.zeros(1, 2, n, dtype=t) for n, t in zip((shown, 2), of_states, strict=False)]
    x = torch.zeros(2, 2, 1, dtype=of_input)
    operands = states if cell == "lstm" else states[0], weights, False, 1, 0.0, grad, False
    function: Any = _FUNCTIONS[cell]
    with torch.autocast("cpu", low), torch.set_grad_enabled(grad):
        if packed:
            return [y.dtype for y in function(x.view(4, 1)[:3], torch.tensor([2, 1]), *operands)]
        return [y.dtype for y in function(x, *operands, False)]

"""An LSTM with `proj_size`, as a plain one whose results are projected afterwards.

The projection moves into the hidden state's weight. The first state is no projection of anything,
so it joins the input of each sequence's first step.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def pays(units: int, projected: int) -> bool:
    """A step's weight grows by units / projected, which a large layer would feel."""
    return units <= max(512, 2 * projected)


def _first_rows(rows: int, batch: int, batch_sizes: Tensor | None) -> tuple[Tensor, Tensor]:
    """Where each sequence begins, for each direction."""
    places = torch.arange(batch, device="cpu")
    if batch_sizes is None:
        return places, places + (rows - batch)
    lengths = (batch_sizes.unsqueeze(1) > places).sum(0)
    return places, (batch_sizes.cumsum(0) - batch_sizes)[lengths - 1] + places


def as_plain(
    x: Tensor, hidden: Tensor, batch_sizes: Tensor | None, directions: Sequence[list[Tensor]]
) -> tuple[Tensor, list[list[Tensor]]]:
    """The input and each direction's parameters, for a hidden state that starts at zero."""
    rows = x.flatten(0, -2)
    count, batch, width = hidden.shape
    firsts = _first_rows(rows.shape[0], batch, batch_sizes)
    zeros = rows.new_zeros(rows.shape[0], width)
    more = [zeros.index_copy(0, firsts[d], hidden[d]) for d in range(count)]
    plain = []
    for d, (of_input, of_hidden, *biases, projection) in enumerate(directions):
        of_first = F.pad(of_hidden, (d * width, (count - 1 - d) * width))
        plain.append([torch.cat([of_input, of_first], 1), of_hidden @ projection, *biases])
    return torch.cat([rows, *more], 1).unflatten(0, x.shape[:-1]), plain


def projected(
    y: Tensor, hidden: Tensor, directions: Sequence[list[Tensor]]
) -> tuple[Tensor, Tensor]:
    """The plain layer's output and last hidden state, as the real one gives them."""
    weights = [parameters[-1] for parameters in directions]
    outputs = map(F.linear, y.chunk(len(weights), -1), weights)
    return torch.cat(list(outputs), -1), torch.stack(list(map(F.linear, hidden, weights)))

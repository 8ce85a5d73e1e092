"""Packed sequences in a form that Dynamo can trace, in the place of `torch.nn.utils.rnn`'s own.

The number of rows and of steps depend on the data, so one graph serves all lengths.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

from ortbridge.torch_internals import assert_all
from ortbridge.torch_internals.recurrent_modules import run_packed
from ortbridge.torch_internals.substitutes import Substitute, are_on_host


def _places(flags: Tensor) -> Tensor:
    return flags.flatten().nonzero().squeeze(1)


def _batch_of(sequence: rnn.PackedSequence) -> int:
    if sequence.sorted_indices is not None:
        return sequence.sorted_indices.shape[0]
    rows = torch.arange(sequence.data.shape[0], device="cpu")
    return _places(rows < sequence.batch_sizes[:1].sum()).shape[0]


def _pack(
    input: Tensor,
    lengths: Tensor | list[int],
    batch_first: bool = False,
    enforce_sorted: bool = True,
) -> rnn.PackedSequence:
    x = input.transpose(0, 1) if batch_first else input
    steps, batch = x.shape[:2]
    counts = lengths.long() if isinstance(lengths, Tensor) else torch.tensor(lengths).long()
    if counts.shape != (batch,) or x.numel() == 0:
        # Dynamo then leaves the call to PyTorch, which has the error for it.
        return _as_in_pytorch(input, lengths, batch_first, enforce_sorted)
    assert_all((counts > 0) & (counts <= steps), "lengths must be from 1 to the padded length")
    order = inverse = None
    if enforce_sorted:
        assert_all(counts[:-1] >= counts[1:], "lengths must fall, unless enforce_sorted is False")
    else:
        counts, order = counts.sort(descending=True)
        inverse = order.argsort()
    is_inside = torch.arange(steps, device="cpu").unsqueeze(1) < counts
    times, places = is_inside.nonzero().unbind(1)
    sizes = is_inside.sum(1)
    data = x[times, places if order is None else order[places]]
    return rnn.PackedSequence(data, sizes[_places(sizes > 0)], order, inverse)


@torch.compiler.disable
def _as_in_pytorch(*arguments: Any) -> rnn.PackedSequence:
    return rnn.pack_padded_sequence(*arguments)


def _pad(
    sequence: rnn.PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    data, sizes, _, inverse = sequence
    if total_length is not None:
        steps = torch.arange(sizes.shape[0], device="cpu")
        assert_all(steps < total_length, "total_length must cover the longest sequence")
        sizes = torch.cat([sizes, sizes.new_zeros(total_length)])
        sizes = sizes[torch.arange(total_length, device="cpu")]
    places = torch.arange(_batch_of(sequence), device="cpu") if inverse is None else inverse
    is_inside = places < sizes.unsqueeze(1)
    rows = ((sizes.cumsum(0) - sizes).unsqueeze(1) + places) * is_inside
    lengths = is_inside.sum(0)
    # Eager's result is dense after it has put the sequences back in their order.
    if batch_first and inverse is not None:
        rows, is_inside = rows.t().contiguous(), is_inside.t().contiguous()
    is_inside = is_inside[(..., *[None] * (data.dim() - 1))]
    padded = torch.where(is_inside, data[rows], data.new_full((), padding_value))
    return padded.transpose(0, 1) if batch_first and inverse is None else padded, lengths


def _forward(self: nn.RNNBase, input: rnn.PackedSequence, hx: Any = None) -> Any:
    """PyTorch's own takes the size of the batch from a tensor's value."""
    data, sizes, order, inverse = input
    self.check_input(data, sizes)
    is_lstm = isinstance(self, nn.LSTM)
    if hx is None:
        count = self.num_layers * (2 if self.bidirectional else 1)
        batch = _batch_of(input)
        hx = data.new_zeros(count, batch, self.proj_size or self.hidden_size)
        hx = (hx, data.new_zeros(count, batch, self.hidden_size)) if is_lstm else hx
    else:
        hx = self.permute_hidden(hx, order)
        batch = (hx[0] if is_lstm else hx).shape[1]
        assert_all(sizes[:1] == batch, "the hidden state must have a row for each sequence")
    y, *last = run_packed(self, data, sizes, hx)
    end: Any = tuple(last) if is_lstm else last[0]
    return rnn.PackedSequence(y, sizes, order, inverse), self.permute_hidden(end, inverse)


def _is_packed(x: object) -> bool:
    return isinstance(x, tuple) and len(x) == 4 and are_on_host(x[0])


SUBSTITUTES = {
    rnn.pack_padded_sequence: Substitute(_pack, lambda input, **_: are_on_host(input)),
    rnn.pad_packed_sequence: Substitute(_pad, lambda sequence, **_: _is_packed(sequence)),
    **dict.fromkeys(
        (nn.LSTM.forward, nn.GRU.forward, nn.RNN.forward),
        Substitute(_forward, lambda input, **_: _is_packed(input)),
    ),
}

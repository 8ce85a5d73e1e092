"""`resize_` of a tensor that was just made, as in `x.new().resize_as_(x)`.

Dynamo breaks the graph at any such call, since other tensors could share the memory.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ortbridge.torch_internals import are_plain_tensors
from ortbridge.torch_internals.substitutes import Substitute, are_on_host, are_sizes, size_in


def _resized(input: Tensor, *size: Any) -> Tensor:
    """It keeps the first elements in the order of memory. Eager leaves new ones unset."""
    shape = size_in(size)
    if input.shape == tuple(shape):
        return input
    memory = input.as_strided((input.numel(),), (1,))
    return F.pad(memory, (0, math.prod(shape) - input.numel())).view(shape).clone()


def _resized_as(input: Tensor, the_template: Tensor) -> Tensor:
    return _resized(input, the_template.shape)


def _has_sizes(input: Any, size: Any) -> bool:
    shape = size_in(size)
    is_plain = are_on_host(input) and are_plain_tensors(input) and not input.requires_grad
    return bool(is_plain and size and are_sizes(shape) and all(n >= 0 for n in shape))


def _has_template(input: Any, the_template: Any) -> bool:
    return isinstance(the_template, Tensor) and _has_sizes(input, (tuple(the_template.shape),))


SUBSTITUTES = {
    Tensor.resize_: Substitute(_resized, _has_sizes, renews=True),
    Tensor.resize_as_: Substitute(_resized_as, _has_template, renews=True),
    torch.resize_as_: Substitute(_resized_as, _has_template, renews=True),
}

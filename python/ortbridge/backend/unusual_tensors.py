"""Tensors that are more, or less, than their memory, which is all that a program reads."""

from typing import Any

import torch
from torch.autograd import forward_ad

from ortbridge import torch_internals
from ortbridge.torch_internals import BoxedCall


def refuse_tangents(arguments: list[Any]) -> None:
    tensors = (x for x in arguments if isinstance(x, torch.Tensor))
    if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise NotImplementedError(
            "ortbridge: a compiled graph cannot carry the tangents of forward-mode AD. "
            "Run the model eagerly for that."
        )


def refuse_batches(gradient: torch.Tensor) -> None:
    if torch_internals.is_batched(gradient):
        raise NotImplementedError(
            "ortbridge: a compiled backward pass takes one gradient at a time. "
            "Drop vectorize=True or is_grads_batched=True, or run the model eagerly."
        )


def with_memory(gradient: torch.Tensor) -> torch.Tensor:
    if torch_internals.is_implicit_zero(gradient):
        return torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
    return gradient


def with_plain_gradients(call: BoxedCall, places: list[int]) -> BoxedCall:
    """Autograd may send zeros that have no memory, or a whole batch of gradients as one."""

    def checked(arguments: list[Any]) -> Any:
        for place in places:
            if isinstance(arguments[place], torch.Tensor):
                refuse_batches(arguments[place])
                arguments[place] = with_memory(arguments[place])
        return call(arguments)

    return torch_internals.boxed(checked)

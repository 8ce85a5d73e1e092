"""Undoes what a call does to a model, so that the next call starts from the same state."""

from collections.abc import Callable, Iterable

import torch
from torch import nn


def snapshot(model: nn.Module | None, tensors: Iterable[torch.Tensor]) -> Callable[[], None]:
    """Gives a function that puts back `tensors`, and the modules' buffers and attributes."""
    modules = list(model.modules()) if model is not None else []
    # A lazy module's first call makes it what it is.
    modules = [m for m in modules if not isinstance(m, nn.modules.lazy.LazyModuleMixin)]
    tables = [(table, dict(table)) for m in modules for table in (vars(m), m._buffers)]
    for _, before in tables:
        before.pop("training", None)  # That one is the caller's to set.
    held = [value for _, before in tables for value in before.values()]
    saved = {
        id(value): (value, value.detach().clone())
        for value in (*tensors, *held)
        if isinstance(value, torch.Tensor) and _has_values(value)
    }

    def restore() -> None:
        for table, before in tables:
            for name in table.keys() - before.keys():
                if isinstance(table[name], torch.Tensor):
                    del table[name]
            table.update(before)
        for tensor, value in saved.values():
            if not torch.equal(tensor, value):
                tensor.data.copy_(value)

    return restore


def _has_values(tensor: torch.Tensor) -> bool:
    # A subclass that wraps other tensors, as a quantized weight does, may know no comparison.
    is_plain = tensor.layout == torch.strided and not hasattr(tensor, "__tensor_flatten__")
    return not nn.parameter.is_lazy(tensor) and is_plain and not tensor.is_meta

"""Undoes what a call does to a model, so that the next call starts from the same state."""

from collections.abc import Callable, Iterable

import torch
from torch import nn


def snapshot(model: nn.Module | None, inputs: Iterable[torch.Tensor] = ()) -> Callable[[], None]:
    """Gives a function that puts back the inputs' values and the modules' buffers and attributes.

    The values of parameters are left alone, as a copy would double the model's memory.
    """
    modules = list(model.modules()) if model is not None else []
    # A lazy module's first call makes it what it is.
    modules = [m for m in modules if not isinstance(m, nn.modules.lazy.LazyModuleMixin)]
    tables = [(table, dict(table)) for m in modules for table in (vars(m), m._buffers)]
    held = [value for _, before in tables for value in before.values()]
    tensors = {
        id(value): (value, value.detach().clone())
        for value in (*inputs, *held)
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta
    }

    def restore() -> None:
        for table, before in tables:
            for name in table.keys() - before.keys():
                if isinstance(table[name], torch.Tensor):
                    del table[name]
            table.update(before)
        for tensor, value in tensors.values():
            if not torch.equal(tensor, value):
                tensor.data.copy_(value)

    return restore

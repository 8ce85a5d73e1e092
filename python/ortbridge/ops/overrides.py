"""Puts operators of ours in the place of PyTorch's composite ones while a graph is traced.

Autograd splits a composite operator, and decides what to save, before any decomposition is asked.
An override comes earlier, and is also reached from inside PyTorch's own functions.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ortbridge import torch_internals

Function = TypeVar("Function", bound=Callable[..., Any])

_overrides: dict[Any, Callable[..., Any]] = {}


def override(op: Any) -> Callable[[Function], Function]:
    """The function takes the operator's arguments. It may decline by returning NotImplemented."""

    def register(function: Function) -> Function:
        _overrides[getattr(op, "default", op)] = function
        return function

    return register


@contextlib.contextmanager
def overrides_installed(wanted: Callable[[Any], bool] = lambda op: True) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for op, function in _overrides.items():
            if wanted(op):
                stack.enter_context(torch_internals.composite_overridden(op, function))
        yield

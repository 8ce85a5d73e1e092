"""Puts operators of ours in the place of PyTorch's composite ones while a graph is traced.

Autograd splits a composite operator, and decides what to save, before any decomposition is asked.
A substitute comes earlier, and is also reached from inside PyTorch's own functions.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ortbridge import torch_internals

Function = TypeVar("Function", bound=Callable[..., Any])

_substitutes: dict[Any, Callable[..., Any]] = {}


def substitute(op: Any) -> Callable[[Function], Function]:
    """The function takes the operator's arguments. It may decline by returning NotImplemented."""

    def register(function: Function) -> Function:
        _substitutes[getattr(op, "default", op)] = function
        return function

    return register


@contextlib.contextmanager
def substitutes_in_place(wanted: Callable[[Any], bool] = lambda op: True) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for op, function in _substitutes.items():
            if wanted(op):
                stack.enter_context(torch_internals.composite_overridden(op, function))
        yield

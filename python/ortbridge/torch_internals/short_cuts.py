"""Runs a frame that Dynamo has converted whole, without Dynamo's hook into the interpreter.

To set that hook and put it back takes longer than a small model runs.
"""

import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from ortbridge.torch_internals import tracing_state


class ShortCuts:
    """For one function, whose graphs need no other frame converted."""

    def __init__(self, function: Callable[..., Any]) -> None:
        from torch._dynamo import eval_frame

        self._scope, self._dynamo = function.__globals__, eval_frame
        # The guards and the code of each graph. The last one that served comes first.
        self._entries: list[tuple[Any, Callable[..., Any]]] = []
        self._is_on = tracing_state.is_checked_release()

    def add(self, guarded_code: Any) -> None:
        if self._is_on:
            entry = weakref.ref(guarded_code.guard_manager), weakref.ref(guarded_code.code)
            self._entries = [entry, *(x for x in self._entries if x[1]())]

    def find(self, variables: dict[str, Any]) -> Callable[..., Any] | None:
        """What Dynamo would run for these arguments, if that is plain to see."""
        stance = self._dynamo._stance
        if stance.stance != "default" or stance.backend or torch._C._len_torch_dispatch_stack():
            return None
        entries = self._entries
        for entry in entries:
            manager, code = entry[0](), entry[1]()
            if manager and code and manager.cache_entry and manager.root.check(variables):
                if entry is not entries[0]:
                    self._entries = [entry, *(x for x in entries if x is not entry)]
                return FunctionType(code, self._scope)
        return None

"""Has Dynamo trace a layer once, and copy the nodes and guards for each layer that is like it.

PyTorch's `nested_compile_region` needs a mark in the model, and guards only the first layer. Here
the graph and the guards come out as if each layer had been traced. A call is copied only if

- the modules are alike (`likeness`), and so are the arguments (`arguments`);
- the first call changed no object that was there before it, and nothing else has since;
- the first call reached its own weights only through `self` (`copies`).
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from ortbridge.torch_internals import is_our_backend, tracing_state
from ortbridge.torch_internals.releases import rely_on
from ortbridge.torch_internals.repeats.arguments import Arguments
from ortbridge.torch_internals.repeats.copies import TracedCall

# Layers of a few kinds may take turns.
_MOST_CANDIDATES = 4
# Tells which of Dynamo's objects are older than a call.
_clock = itertools.count()


class _Frame:
    """The calls of modules in one frame that Dynamo converts."""

    def __init__(self) -> None:
        # When each object that has been changed was made. -1 is before the frame.
        self.changed: list[int] = []
        # The same of iterators. The loop over the layers moves one, but a layer must not.
        self.advanced: list[int] = []
        self._calls: dict[type, list[tuple[TracedCall, Callable[[], bool]]]] = {}

    def call(self, trace: Callable[[], Any], module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        arguments = Arguments((args, kwargs))
        earlier = self._calls.setdefault(type(module.value), [])
        for call, is_current in reversed(earlier[-_MOST_CANDIDATES:]):
            if is_current() and (result := call.copy_for(module, tx, arguments)) is not None:
                return result
        now, known = next(_clock), len(self.advanced)
        is_current = self._watch(tx.output, now)
        result, traced = TracedCall.record(trace, module, tx, arguments)
        if traced and min(self.advanced[known:], default=now) >= now and is_current():
            earlier.append((traced, is_current))
        return result

    def _watch(self, output: Any, now: int) -> Callable[[], bool]:
        """Tells whether all that a call could read is still as it is now."""
        known, changed = len(self.changed), self.changed
        settings, state = torch._C._dynamo.guards.GlobalStateGuard(), _other_state(output)
        return lambda: (
            min(changed[known:], default=now) >= now
            and settings.check()
            and _other_state(output) == state
        )


def _other_state(output: Any) -> tuple[Any, ...]:
    modes = output.root_tx.symbolic_torch_function_state
    return (
        (modes.torch_function_subclass_enabled, modes.torch_function_mode_enabled),
        [*map(id, modes.mode_stack)],
        torch._C._functorch.get_dynamic_layer_stack_depth(),
        torch.autograd.forward_ad._current_level,
        (len(output.random_calls), len(output.root_tx.debug_locals)),
        (len(output.side_effects.tensor_hooks), len(output.side_effects.save_for_backward)),
    )


def _frame_of(output: Any) -> _Frame | None:
    if "_ortbridge_calls" not in vars(output):
        output._ortbridge_calls = _Frame() if is_our_backend(output.compiler_fn) else None
        output.add_cleanup_hook(functools.partial(setattr, output, "_ortbridge_calls", None))
    return output._ortbridge_calls


def install() -> None:
    """Holds for the frames that Dynamo converts for us. Other backends see no change."""
    if not tracing_state.is_checked_release():
        return
    from torch._dynamo.side_effects import SideEffects
    from torch._dynamo.variables import base
    from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable as Module

    rely_on(SideEffects, "check_allowed_side_effect")
    call, make = Module.call_function, base.MutationType.__init__
    check = SideEffects.check_allowed_side_effect

    def call_function(module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        frame, tracer = _frame_of(tx.output), tx.output.current_tracer
        is_layer = module.source and getattr(module.value, "_modules", None)
        if not (frame and is_layer and tracer is tx.output.root_tracer):
            return call(module, tx, args, kwargs)
        return frame.call(lambda: call(module, tx, args, kwargs), module, tx, args, kwargs)

    def note_age(mutation: Any, kind: Any) -> None:
        make(mutation, kind)
        mutation._ortbridge_made = next(_clock) if kind is base.SourceType.New else -1

    def note_change(effects: Any, item: Any) -> bool:
        frame = getattr(effects.output_graph_weakref(), "_ortbridge_calls", None)
        if frame:
            changes = frame.advanced if "Iterator" in type(item).__name__ else frame.changed
            changes.append(getattr(item.mutation_type, "_ortbridge_made", -1))
        return check(effects, item)

    Module.call_function = call_function  # type: ignore[method-assign, assignment]
    base.MutationType.__init__ = note_age  # type: ignore[method-assign, assignment]
    SideEffects.check_allowed_side_effect = note_change  # type: ignore[method-assign, assignment]

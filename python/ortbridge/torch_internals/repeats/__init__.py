"""Has Dynamo trace a layer once, and copy the nodes and guards for each layer that is like it.

PyTorch's `nested_compile_region` needs a mark in the model, and guards only the first layer. Here
the graph and the guards come out as if each layer had been traced. A call is copied only if

- the modules are alike (`likeness`), and so are the arguments (`arguments`);
- the first call changed no object that was there before it, and nothing else has since;
- the first call reached its own weights only through `self` (`copies`).
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from ortbridge.torch_internals import is_our_backend, tracing_state
from ortbridge.torch_internals.releases import rely_on
from ortbridge.torch_internals.repeats.arguments import Arguments
from ortbridge.torch_internals.repeats.changes import Changes, Moment, note_age
from ortbridge.torch_internals.repeats.copies import TracedCall

# Layers of a few kinds may take turns.
_MOST_CANDIDATES = 4


class _Frame:
    """The calls of modules in one frame that Dynamo converts."""

    def __init__(self) -> None:
        self.changes = Changes()
        self._calls: dict[type, list[tuple[TracedCall, Moment]]] = {}

    def call(self, trace: Callable[[], Any], module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        arguments = Arguments((args, kwargs))
        earlier = self._calls.setdefault(type(module.value), [])
        for call, start in reversed(earlier[-_MOST_CANDIDATES:]):
            if start.is_unchanged() and (copy := call.copy_for(module, tx, arguments)) is not None:
                return copy
        start = Moment(self.changes, tx.output)
        result, traced = TracedCall.record(trace, module, tx, arguments)
        if traced and start.is_unchanged() and not start.has_iterated():
            earlier.append((traced, start))
        return result


class _KnownVariables(dict[Any, Any]):
    """Dynamo notes each path that it reads, but not one whose variable it has at hand."""

    def __init__(self, output: Any) -> None:
        super().__init__(output.variable_tracker_cache)
        self._tracer = weakref.ref(output.root_tracer)

    def get(self, source: Any, default: Any = None) -> Any:
        if source in self and (tracer := self._tracer()):
            tracer.traced_sources.add(source)
        return super().get(source, default)


def _frame_of(output: Any) -> _Frame | None:
    if "_ortbridge_calls" not in vars(output):
        output._ortbridge_calls = _Frame() if is_our_backend(output.compiler_fn) else None
        if output._ortbridge_calls:
            output.variable_tracker_cache = _KnownVariables(output)
        output.add_cleanup_hook(functools.partial(setattr, output, "_ortbridge_calls", None))
    return output._ortbridge_calls


def install() -> None:
    """Holds for the frames that Dynamo converts for us. Other backends see no change."""
    if not tracing_state.is_checked_release():
        return
    from torch._dynamo.side_effects import SideEffects
    from torch._dynamo.variables import base
    from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable as Module

    rely_on(SideEffects, "mutation", "store_attr")
    call, make = Module.call_function, base.MutationType.__init__
    plain_mutation, plain_store = SideEffects.mutation, SideEffects.store_attr

    def call_function(module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        frame, tracer = _frame_of(tx.output), tx.output.current_tracer
        is_layer = module.source and getattr(module.value, "_modules", None)
        if not (frame and is_layer and tracer is tx.output.root_tracer):
            return call(module, tx, args, kwargs)
        return frame.call(lambda: call(module, tx, args, kwargs), module, tx, args, kwargs)

    def make_dated(mutation: Any, kind: Any) -> None:
        make(mutation, kind)
        if kind is base.SourceType.New:
            note_age(mutation)

    def mutation(effects: Any, item: Any) -> None:
        if frame := getattr(effects.output_graph_weakref(), "_ortbridge_calls", None):
            frame.changes.note_contents(item)
        plain_mutation(effects, item)

    def store_attr(effects: Any, item: Any, name: str, *more: Any, **named: Any) -> None:
        if frame := getattr(effects.output_graph_weakref(), "_ortbridge_calls", None):
            frame.changes.note_attribute(effects, item, name)
        plain_store(effects, item, name, *more, **named)

    for holder, name, stand_in in (
        (Module, "call_function", call_function),
        (base.MutationType, "__init__", make_dated),
        (SideEffects, "mutation", mutation),
        (SideEffects, "store_attr", store_attr),
    ):
        setattr(holder, name, stand_in)

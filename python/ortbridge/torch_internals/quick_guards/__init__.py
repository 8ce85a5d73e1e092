"""Spares a call the walk over the guards of its model, which takes longer than a small graph runs.

Those guards read only objects that a *snapshot* notes. While it holds, they would pass again.
When it does not, Dynamo's own guards decide, so it neither causes a compilation nor prevents one.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from ortbridge.torch_internals import is_our_backend, tracing_state
from ortbridge.torch_internals.quick_guards.noting import Notes
from ortbridge.torch_internals.releases import rely_on

# Fewer guards than this are walked as fast as a snapshot is checked.
_FEWEST_GUARDS = 120
# Models of one class share their graphs, and each has its own snapshot.
_MOST_SNAPSHOTS = 128
# To take a snapshot costs what this many calls save by it.
_HITS_THAT_REPAY = 100

_make_snapshot: Callable[[], Any]


def install(make_snapshot: Callable[[], Any]) -> None:
    """Holds for the frames that Dynamo converts for us. Other backends see no change."""
    global _make_snapshot
    _make_snapshot = make_snapshot
    if not tracing_state.is_checked_release():
        return
    from torch._dynamo.convert_frame import DynamoOutput

    rely_on(DynamoOutput, "build_guards")
    original = DynamoOutput.build_guards

    @functools.wraps(original)
    def build_guards(
        converted: Any, code: Any, hooks: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        built, output = (
            original(converted, code, hooks, *args, **kwargs),
            converted.tracer_output.output_graph,
        )
        is_plain = not (
            output.aotautograd_guards or built.guards_state or (hooks and hooks.guard_filter_fn)
        )
        if is_plain and is_our_backend(output.compiler_fn):
            state = dataclasses.replace(output.dump_guards_state(), skip_guards_check=True)
            hasten(built.guard_manager, code, state, size_conditions(output.guards))
        return built

    DynamoOutput.build_guards = build_guards  # type: ignore[method-assign, assignment]


def size_conditions(guards: Any) -> list[str]:
    """As Python text. Dynamo has it once it has built the guards."""
    of_sizes = (guard for guard in guards if guard.create_fn_name() == "SHAPE_ENV")
    return list(dict.fromkeys(text for guard in of_sizes for text in guard.code_list or ()))


def manager_of(code: Any, state: Any, conditions: list[str]) -> Any:
    """What checks the guards of `state`, for the values that they find now."""
    from torch._dynamo import guards, output_graph
    from torch.fx.experimental.symbolic_shapes import _ShapeGuardsHelper

    texts = _ShapeGuardsHelper(conditions)
    return guards.CheckFunctionManager(
        code,
        output_graph.OutputGraphCommon(state),
        shape_code_parts=guards.ShapeCodeParts(texts, texts, None, True, []),
    ).guard_manager


def hasten(manager: Any, code: Any, state: Any, conditions: list[str]) -> None:
    """Has `manager` check a snapshot and the guards that it leaves. All must pass for `state`."""
    from torch._dynamo import config

    if len(state.guards) < _FEWEST_GUARDS or not torch._C._is_torch_function_enabled():
        return
    notes = Notes(_make_snapshot(), state.local_scope, state.global_scope)
    idle = "EMPTY_NN_MODULE_HOOKS_DICT" if config.skip_nnmodule_hook_guards else None
    guards = (guard for guard in state.guards if guard.create_fn_name() != idle)
    noted, left = notes.take(guards, state.guard_on_key_order, state.input_source_to_sizes_strides)
    if len(noted) < _FEWEST_GUARDS:
        return
    fresh = [torch._guards.Guard(guard.originating_source, guard.create_fn) for guard in left]
    quick = manager_of(code, dataclasses.replace(state, _guards=fresh), conditions)
    watch = _Watch(manager.root, notes, noted, left, state)
    quick.root.add_epilogue_lambda_guard(watch.passes, ["the model is as it was"], None)
    if not quick.root.check(state.local_scope):
        return
    # The reason for a recompilation still comes from all the guards.
    manager.check_verbose, manager.root = manager.root.check_verbose, quick.root


class _Watch:
    def __init__(
        self, all_guards: Any, notes: Notes, noted: list[Any], left: list[Any], state: Any
    ) -> None:
        self._all_guards, self._noted = all_guards, noted
        self._globals, self._ordered = state.global_scope, set(state.guard_on_key_order)
        self._layouts = notes.layouts
        tensors = [g.name for g in left if g.create_fn_name() == "TENSOR_MATCH"]
        self._anchors = notes.anchors
        self._find = _ids_of([source.name for source in notes.anchors], tensors, self._globals)
        self._snapshots = {self._find(state.local_scope)[0]: notes.result()}
        self._hits = 0
        self._misses = collections.Counter[tuple[int, ...]]()

    def passes(self, variables: dict[str, Any]) -> bool:
        anchors, tensors = self._find(variables)
        known = self._snapshots.get(anchors)
        # Dynamo also guards that no argument is one of the buffers.
        if known and known.snapshot.holds() and known.buffers.isdisjoint(tensors):
            self._hits += 1
            return True
        # The guards around this one have found that on, and then turned it off.
        with torch._C._EnableTorchFunction():
            if not self._all_guards.check(variables):
                return False
        if self._hits > _HITS_THAT_REPAY:
            self._hits = 0
            self._misses.clear()
        if len(self._misses) > _MOST_SNAPSHOTS:
            self._misses.clear()
            self._snapshots.clear()
        # Ever more seldom, for a model that has other objects at each call, as under FSDP.
        misses = self._misses[anchors] = self._misses[anchors] + 1
        if misses > 1 and misses.bit_count() == 1:
            notes = Notes(_make_snapshot(), variables, self._globals)
            _, left = notes.take(self._noted, self._ordered, self._layouts)
            if not left and set(notes.anchors) <= set(self._anchors):
                self._snapshots[anchors] = notes.result()
        return True


def _ids_of(anchors: list[str], tensors: list[str], scope: dict[str, Any]) -> Any:
    from torch._dynamo.guards import _get_closure_vars

    first, second = ("".join(f"id({name}), " for name in names) for names in (anchors, tensors))
    return eval(f"lambda L: (({first}), ({second}))", {"G": scope, **_get_closure_vars()})

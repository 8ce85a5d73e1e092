"""A frame that Dynamo has converted, in a form that a later process can take up with no tracing.

PyTorch's own precompilation drops each guard that compares addresses, so it would miss a replaced
function or hook. Here `facts` stands in for all guards. Where those hold, the guards are built
again from the live objects, and protect later calls as ever.
"""

import builtins
import copy
import dataclasses
import functools
import importlib
import marshal
import pickle
import secrets
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from ortbridge.torch_internals import facts, quick_guards
from ortbridge.torch_internals.facts import Fact, Facts
from ortbridge.torch_internals.fingerprints import Unprovable, is_plain

_GRAPH = "__compiled_fn_"


class Trace:
    """What Dynamo learns of one frame. It forgets most of that before the conversion returns."""

    def __init__(self) -> None:
        self._output: Any = None
        self.guards: list[Any] = []

    def note_output(self) -> None:
        """To be called from the backend."""
        from torch._dynamo import symbolic_convert

        translator = getattr(symbolic_convert.tls, "current_tx", None)
        self._output = translator and translator.output

    def note_guards(self, guards: Any) -> None:
        from torch._dynamo.guards import convert_to_concrete_values

        output, self._output = self._output, None
        if output is None or output.compile_subgraph_reason.graph_break:
            return
        self.guards = sorted(guards, key=lambda guard: guard.sort_key())
        self.codes = list(output.tracing_context.traced_code)
        self.ordered = set(output.guard_on_key_order)
        # A symbol that tracing has fixed is a number here, and has no other guard.
        self.layouts = {
            source: {key: convert_to_concrete_values(layout[key]) for key in ("size", "stride")}
            for source, layout in output.input_source_to_sizes_strides.items()
        }


def listen(convert: Any, trace: Trace | None) -> None:
    """Has Dynamo's callback tell `trace` of the guards that it makes."""
    convert.hooks.guard_export_fn = trace and trace.note_guards


def is_convertible() -> bool:
    """Otherwise Dynamo skips the frame, or splits its graph for DDP."""
    from torch._dynamo import config

    is_split = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None
    return not (config.disable or is_split)


@dataclasses.dataclass(frozen=True)
class SavedFrame:
    # The names that Dynamo added to the frame's globals, each with a module and a path in it.
    names: dict[str, tuple[str, str | None]]
    facts: Facts
    code: bytes
    constants: tuple[Any, ...]
    # A pickle, as it is large and only read on a hit.
    guards: bytes

    @classmethod
    def of(cls, trace: Trace, frame: Any, result: Any) -> "SavedFrame":
        if not (trace.guards and result.guarded_code):
            raise Unprovable("Dynamo did not make one graph of it")
        code = result.guarded_code.code
        if not is_plain(code.co_consts):
            raise Unprovable("it returns an object that it cannot make again")
        conditions = quick_guards.size_conditions(trace.guards)
        wanted = facts.wanted(trace.guards, conditions, trace.layouts)
        text = "\n".join(fact.expression for fact in wanted)
        names = {
            name: _home_of(value)
            for name, value in frame.f_globals.items()
            if name in code.co_names or f"G[{name!r}]" in text
            if not name.startswith(_GRAPH)
        }
        wanted += [Fact(f"G[{name!r}]") for name, (_, path) in names.items() if path]
        found = Facts.of(wanted, trace.codes, frame)
        guards = [
            (g.originating_source, g.create_fn_name(), facts.keywords(g)) for g in trace.guards
        ]
        state = guards, conditions, trace.ordered, trace.layouts, dict(seen_sizes(frame))
        bare = marshal.dumps(code.replace(co_consts=(), co_filename=""))
        return cls(names, found, bare, code.co_consts, pickle.dumps(state))

    def holds(self, frame: Any) -> bool:
        try:
            return self.facts.hold(frame, self._globals())
        except Exception:  # Such as an attribute that is no longer there.
            return False

    def restore(self, frame: Any, frame_state: Any, graph: Callable[..., Any]) -> Any:
        """What Dynamo's conversion would return. Only for a frame of which the facts hold."""
        from torch._dynamo import convert_frame, utils
        from torch._dynamo import types as dynamo_types

        scope = self._globals()
        guards, conditions, ordered, layouts, sizes = pickle.loads(self.guards)
        number = convert_frame.get_compile_id(frame_state)
        with torch._guards.compile_context(torch._guards.CompileContext(number)):
            manager = _guard_manager(frame, scope, guards, conditions, ordered, layouts)

        code = marshal.loads(self.code)
        scope |= {n: torch.compiler.disable(graph) for n in code.co_names if n.startswith(_GRAPH)}
        # Dynamo numbers its names afresh in each process, and refuses to use one twice.
        fresh = {name: f"{name}_{secrets.token_hex(8)}" for name in code.co_names if name in scope}
        code = code.replace(
            co_names=tuple(fresh.get(name, name) for name in code.co_names),
            co_consts=self.constants,
            co_name=frame.f_code.co_name,
            co_filename=frame.f_code.co_filename,
        )
        utils.CleanupManager.instance[code] = [
            utils.CleanupHook.create(frame.f_globals, new, scope[old]) for old, new in fresh.items()
        ]
        utils.orig_code_map[code] = frame.f_code
        convert_frame.input_codes.add(frame.f_code)
        convert_frame.output_codes.add(code)
        for name, size in sizes.items():
            seen_sizes(frame)[name] |= copy.copy(size)
        label = f"Torch-Compiled Region: {number}"
        return dynamo_types.wrap_guarded_code(
            dynamo_types.GuardedCode(code, manager, number, label)
        )

    def _globals(self) -> dict[str, Any]:
        return {name: _at_home(*home) for name, home in self.names.items()}


def seen_sizes(frame: Any) -> Any:
    """By the name of each input, what Dynamo remembers to tell which of its sizes vary."""
    from torch._dynamo import pgo

    return pgo.get_code_state()[pgo.CodeId.make(frame.f_code)].automatic_dynamic


def _home_of(value: Any) -> tuple[str, str | None]:
    """A module and a path in it. No path stands for the module, and an empty one for its dict."""
    home: tuple[str, str | None]
    if value is vars(builtins):
        return "builtins", ""
    if isinstance(value, types.ModuleType):
        home = value.__name__, None
    elif type(value) is dict:
        home = value.get("__name__", ""), ""
    else:
        home = getattr(value, "__module__", ""), getattr(value, "__qualname__", "?")
    try:
        if _at_home(*home) is value:
            return home
    except (AttributeError, KeyError):
        pass
    raise Unprovable(f"it uses {'.'.join(filter(None, home)) or 'code'} that cannot be imported")


def _at_home(module: str, path: str | None) -> Any:
    # A library may load a part at its first use. But an entry never loads a library.
    if module not in sys.modules and module.partition(".")[0] in sys.modules:
        importlib.import_module(module)
    found = sys.modules[module]
    if path is None:
        return found
    return functools.reduce(getattr, path.split("."), found) if path else vars(found)


def _guard_manager(
    frame: Any, scope: dict[str, Any], stored: Any, conditions: Any, ordered: Any, layouts: Any
) -> Any:
    """Raises unless the guards pass for the frame, as some of them are no facts."""
    from torch._dynamo import guards, output_graph

    def made(source: Any, kind: str, keywords: dict[str, Any]) -> Any:
        create = getattr(guards.GuardBuilder, kind)
        return torch._guards.Guard(
            source, functools.partial(create, **keywords) if keywords else create
        )

    state = output_graph.OutputGraphGuardsState(
        local_scope=dict(frame.f_locals),
        global_scope=scope,
        torch_function_mode_stack=[],
        guard_on_key_order=ordered,
        input_source_to_sizes_strides=layouts,
        dual_level=-1,
        functorch_layers=[],
        current_device=None,
        global_state_guard=torch._C._dynamo.guards.GlobalStateGuard(),
        _guards=[made(*guard) for guard in stored],  # type: ignore[arg-type]
        _aotautograd_guards=[],
        skip_guards_check=True,
    )
    manager = quick_guards.manager_of(frame.f_code, state, conditions)
    if not manager.check(state.local_scope):
        raise Unprovable("its guards fail")
    quick_guards.hasten(manager, frame.f_code, state, conditions)
    return manager

"""Finds the first operator whose result or gradient differs from eager's.

It compiles ever shorter beginnings of a graph, and not each operator alone, because a fault may lie
in a fusion.
"""

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ortbridge.backend import backend
from ortbridge.capture.fx_import import location_of
from ortbridge.observers import observe
from ortbridge.tools.diagnosis.excerpt import GraphCall, cut_out, holds_tensors, operators
from ortbridge.tools.diagnosis.referee import Difference, Referee
from ortbridge.tools.diagnosis.trial import Trial, autocast_dtypes, copy_of
from ortbridge.tools.outputs import named_tensors
from ortbridge.torch_internals import TorchDispatchMode, pytree

# A graph in a loop runs many times, and each call that is kept holds its inputs.
_CALLS_KEPT = 3


@dataclass
class Culprit:
    operator: str
    location: str
    explanation: str
    # The fewest operators that show the difference. None if the difference is Dynamo's.
    call: GraphCall | None = None


class _Watcher(TorchDispatchMode):
    def __init__(self, watch: Callable[[Any, Any, Any], None]) -> None:
        super().__init__()
        self._watch = watch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._watch(func, args, result)
        return result


def _name(node: fx.Node) -> str:
    if hasattr(node.target, "overloads") or hasattr(node.target, "overloadpacket"):
        return str(node.target)
    return str(getattr(node.target, "__name__", node.target))


def _aten_operators(call: GraphCall, gradients: bool) -> list[str]:
    seen: dict[str, None] = {}

    def watch(func: Any, *_: Any) -> None:
        if not func.is_view:
            seen[str(func.overloadpacket)] = None

    with call.state(), torch.random.fork_rng([]):
        inputs = copy_of(call.inputs)
        with _Watcher(watch):
            result = call.graph(*inputs)
        outputs = [tensor for tensor in named_tensors(result).values() if tensor.requires_grad]
        leaves = [t for t in named_tensors(inputs).values() if t.requires_grad]
        if gradients and outputs and leaves:
            ones = [torch.ones_like(output) for output in outputs]
            with _Watcher(watch):
                torch.autograd.grad(outputs, leaves, ones, allow_unused=True)
    return list(seen)


def _record_calls(trial: Trial) -> list[GraphCall]:
    """Runs the model through Dynamo alone, and gives the calls of its graphs in order."""
    calls: list[GraphCall] = []

    def recorder(graph: fx.GraphModule, _: Any) -> Callable[..., Any]:
        def run(*inputs: Any) -> Any:
            if sum(call.graph is graph for call in calls) < _CALLS_KEPT:
                autocast = autocast_dtypes()
                calls.append(GraphCall(graph, copy_of(inputs), torch.is_grad_enabled(), autocast))
            return graph(*inputs)

        return run

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=recorder):
        trial.run(torch.compile(trial.model, backend=recorder))
    return calls


class _Locator:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options

    def differences(self, call: GraphCall, gradients: bool) -> list[Difference]:
        trial = Trial(call.graph, call.inputs, {})
        trial.gradients = gradients
        torch.compiler.reset()
        # What is observed is compiled afresh, and never comes from the cache.
        with call.state(), observe():
            referee = Referee(trial)
            if referee.random:
                return []
            compiled = torch.compile(call.graph, backend=backend, options=self._options)
            return referee.differences(compiled)

    def first_in_graphs(self, calls: list[GraphCall]) -> Culprit | None:
        # A wrong value spoils the gradients too, so values come first.
        for gradients in (False, True):
            for call in calls:
                if gradients and not call.grad_enabled:
                    continue
                if culprit := self._first_in(call, gradients):
                    return culprit
        return None

    def _first_in(self, call: GraphCall, gradients: bool) -> Culprit | None:
        nodes = operators(call.graph)

        def differs_by(stop: int) -> bool:
            return bool(self.differences(cut_out(call, 0, stop), gradients))

        if not nodes or not differs_by(len(nodes)):
            return None
        stop = bisect.bisect_left(range(len(nodes)), True, lo=1, key=differs_by)
        length = 1
        while True:
            start = max(0, stop - length)
            part = cut_out(call, start, stop)
            if (found := self.differences(part, gradients)) or start == 0:
                break
            length += max(1, length // 2)

        node = nodes[stop - 1]
        name = _name(node)
        if aten := _aten_operators(cut_out(call, stop - 1, stop), gradients):
            name += "" if aten == [name] else f" ({', '.join(aten)})"
        what = "Its value agrees, and its gradient differs" if gradients else "It differs"
        others = [_name(other) for other in nodes[start : stop - 1]]
        when = f"only after {', '.join(others[-8:])}" if others else "on its own"
        explanation = f"{what} {when}, given eager's inputs: {found[0] if found else 'at times'}."
        return Culprit(name, location_of(node), explanation, part)


def _fingerprints(value: Any) -> list[tuple[Any, ...]]:
    tensors = [t.detach() for t in pytree.tree_leaves(value) if isinstance(t, torch.Tensor)]
    dense = [t.to_dense().resolve_conj().flatten().contiguous().cpu() for t in tensors]
    return [(t.dtype, hash(t.clone().view(torch.uint8).numpy().tobytes())) for t in dense]


def _first_unknown_to_eager(trial: Trial, calls: list[GraphCall]) -> Culprit | None:
    """The first value in Dynamo's graphs that eager never computes, bit for bit."""
    known: set[tuple[Any, ...]] = set()
    with torch.compiler.set_stance("force_eager"):
        trial.run(trial.model, _Watcher(lambda _, *values: known.update(_fingerprints(values))))
    for call in calls:
        interpreter = fx.Interpreter(call.graph, garbage_collect_values=False)
        with call.state():
            interpreter.run(*copy_of(call.inputs))
        known.update(_fingerprints(call.inputs))
        # The interpreter keeps a value as its last write left it, which eager has seen too.
        for node in filter(holds_tensors, operators(call.graph)):
            if not known.issuperset(_fingerprints(interpreter.env[node])):
                return Culprit(
                    _name(node),
                    location_of(node),
                    "Eager never computes this value: Dynamo's trace of the model differs from "
                    "the model, with any backend.",
                )
    return None


def locate(trial: Trial, options: dict[str, Any], random: bool) -> Culprit | None:
    calls = _record_calls(trial)
    with trial.restoring():  # The calls hold the model's own weights.
        culprit = _Locator(options).first_in_graphs(calls)
        return culprit if culprit or random else _first_unknown_to_eager(trial, calls)

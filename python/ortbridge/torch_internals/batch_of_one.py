"""Lets one graph serve a batch of one and larger ones, which Dynamo would compile apart.

Dynamo takes a symbolic size to be at least 2. Here the first size of an argument is at least 1, so
each test of it by the model becomes a guard, as any other test does. PyTorch's own operators ask
all the time whether a size is 1, mostly to take a short cut. They ask through `guard_or_false` and
`guard_or_true`, which name the answer that serves any size, and they are given that one.

PyTorch's `backed_size_oblivious` does that to every question about every size, and gets `squeeze`
wrong. The few operators whose meaning changes at 1 are refused here.
"""

import contextlib
import copy
import inspect
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ortbridge.torch_internals import (
    TORCH_FOLDER,
    may_be_written,
    saved_frames,
    tracing_lock,
    tracing_state,
)

_MAY_COPY = ("contiguous", "reshape", "reshape_as", "flatten", "ravel", "to", "rearrange")


class BatchOfOne:
    """For the frame of one module, whose locals `args` and `kwargs` hold the call's arguments."""

    def __init__(self) -> None:
        self._has_failed = False
        self._symbols: set[Any] = set()

    def convert(self, frame: Any, dynamo: Callable[[], Any], names: str = "") -> Any:
        """Converts the frame in this way if that gives one graph, and otherwise as usual.

        `names` is a regular expression for the sizes, if they are not the arguments' batches.
        """
        from torch._dynamo import utils

        batches = (
            "" if self._has_failed else names or "|".join(map(re.escape, _varying_batches(frame)))
        )
        if not batches:
            return dynamo()
        breaks, counters = len(utils.graph_break_reasons), copy.deepcopy(utils.counters)
        # An error of the model's own comes again below.
        with contextlib.suppress(Exception), self._tracing(batches):
            result = dynamo()
            if result.guarded_code and len(utils.graph_break_reasons) == breaks:
                return result
        self._has_failed = True
        del utils.graph_break_reasons[breaks:]
        utils.counters.clear()
        utils.counters.update(counters)
        return dynamo()

    def check(self, captured: torch.fx.GraphModule) -> None:
        """Raises if the graph would be wrong for a batch of one, or is not the whole frame."""
        if not self._symbols:
            return
        if captured.compile_subgraph_reason.graph_break:  # type: ignore[union-attr]
            raise NotImplementedError("the graph breaks")
        graphs = (part.graph for part in captured.modules() if hasattr(part, "graph"))
        nodes: list[torch.fx.Node] = [node for graph in graphs for node in graph.nodes]  # type: ignore[union-attr]
        assigned = [_example(node.args[0]) for node in nodes if _name_of(node) == "setitem"]
        assigned = [x for x in assigned if isinstance(x, torch.Tensor)]
        for node in nodes:
            source = _example(next(iter(node.all_input_nodes), None))
            if not isinstance(source, torch.Tensor):
                continue
            axes = [axis for axis, size in enumerate(source.shape) if self._is_batch(size)]
            if axes and _changes_at_one(node, source, axes, assigned):
                raise NotImplementedError(f"{node.name} does something else to a batch of one")

    def _is_batch(self, size: Any) -> bool:
        return isinstance(size, torch.SymInt) and bool(size.node.expr.free_symbols & self._symbols)

    @contextlib.contextmanager
    def _tracing(self, batches: str) -> Iterator[None]:
        from torch.fx.experimental import symbolic_shapes
        from torch.fx.experimental.sym_node import SymNode
        from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
        from torch.utils._sympy.numbers import int_oo

        create, ask = ShapeEnv.create_symbol, symbolic_shapes._guard_or
        plain_truth, owner = torch.SymBool.__bool__, threading.get_ident()
        symbols, answers = self._symbols, dict[Any, bool | None]()

        signature, plain_guard = inspect.signature(create), SymNode.guard_bool

        def create_symbol(*args: Any, **kwargs: Any) -> Any:
            call = signature.bind(*args, **kwargs)
            given = call.arguments
            varies = given.get("dynamic_dim") in (DimDynamic.DYNAMIC, DimDynamic.DUCK)
            if threading.get_ident() != owner or not (
                varies and re.fullmatch(batches, given["source"].name)
            ):
                return create(*args, **kwargs)
            given.update(dynamic_dim=DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
            symbol = create(*call.args, **call.kwargs)
            if symbol.is_Symbol:
                given["self"].constrain_symbol_range(symbol, 1, int_oo)
                symbols.add(symbol)
            return symbol

        def only_if_larger(question: Any) -> bool | None:
            """The answer for all larger batches, to a question that a batch of one leaves open."""
            if not isinstance(question, torch.SymBool) or threading.get_ident() != owner:
                return None
            asked, decide = question.node.expr, question.node.shape_env._maybe_evaluate_static
            if symbols.isdisjoint(asked.free_symbols):
                return None
            if asked not in answers:
                larger = decide(asked.xreplace({symbol: symbol + 1 for symbol in symbols}))
                is_open = larger is not None and decide(asked) is None
                answers[asked] = bool(larger) if is_open else None
            return answers[asked]

        def guard_or(question: Any, general: bool) -> bool:
            if only_if_larger(question) is None or _is_called_from("squeeze"):
                return ask(question, general)
            return general

        def truth(question: Any) -> bool:
            # It asks plainly, though only to pass over a stride that any value serves for.
            if sys._getframe(1).f_code.co_name == "_collapse_view_helper":
                answer = only_if_larger(question)
                return plain_truth(question) if answer is None else answer
            return plain_truth(question)

        def guard_bool(node: Any, *place: Any) -> bool:
            answer = (
                only_if_larger(torch.SymBool(node)) if _is_reshaping(sys._getframe(1)) else None
            )
            return plain_guard(node, *place) if answer is None else answer

        with tracing_lock(), contextlib.ExitStack() as undo:
            undo.callback(symbols.clear)
            # With free sizes, a lookup in that cache takes longer than the work that it spares.
            undo.enter_context(torch._dynamo.config.patch(fake_tensor_cache_enabled=False))
            for holder, name, stand_in in (
                (ShapeEnv, "create_symbol", create_symbol),
                (symbolic_shapes, "_guard_or", guard_or),
                (torch.SymBool, "__bool__", truth),
                (SymNode, "guard_bool", guard_bool),
            ):
                undo.callback(setattr, holder, name, getattr(holder, name))
                setattr(holder, name, stand_in)
            yield


def _is_reshaping(frame: Any) -> bool:
    """Whether the frame has called C++'s `reshape`, which asks only to find out if it must copy."""
    code = frame.f_code
    if not code.co_filename.startswith(TORCH_FOLDER):
        return False
    return code.co_name == "matmul" or (
        code.co_name == "run_node"
        and getattr(frame.f_locals.get("node"), "target", "") == "reshape"
    )


def _is_called_from(function: str) -> bool:
    """Past this, the stand-in and `guard_or_false`, and perhaps a generator expression."""
    frame: Any = sys._getframe(3)
    return function in (frame.f_code.co_name, frame.f_back.f_code.co_name)


def _varying_batches(frame: Any) -> set[str]:
    """Dynamo's names for them. Once any size of an argument has changed, its batch varies too."""
    from torch._dynamo import config, pgo

    if torch.is_grad_enabled() or not tracing_state.is_checked_release():
        return set()
    given = {f"L['args'][{place}]": x for place, x in enumerate(frame.f_locals["args"])}
    given |= {f"L['kwargs'][{name!r}]": x for name, x in frame.f_locals["kwargs"].items()}
    batches = set()
    for name, x in given.items():
        if type(x) is not torch.Tensor or not x.is_cpu or x.is_nested or x.ndim < 2 or not len(x):
            continue
        if x.shape[:2] == (1, 1):
            continue  # A lone token has a graph of its own, and fixed sizes trace twice as fast.
        seen = saved_frames.seen_sizes(frame).get(name)
        is_known = seen and isinstance(seen.size, tuple) and len(seen.size) == x.ndim
        if config.automatic_dynamic_shapes and is_known and seen.size != tuple(x.shape):
            seen.size = (pgo.auto_dynamic, *seen.size[1:])
        elif config.assume_static_by_default:
            continue
        batches.add(f"{name}.size()[0]")
    return batches


def _example(node: Any) -> Any:
    return getattr(node, "meta", {}).get("example_value")


def _name_of(node: torch.fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _changes_at_one(
    node: torch.fx.Node, source: torch.Tensor, axes: list[int], assigned: list[torch.Tensor]
) -> bool:
    name, result = _name_of(node), _example(node)
    if name.startswith("squeeze") and node.op != "placeholder":
        named = [*node.args[1:], *(v for k, v in node.kwargs.items() if k != "input")]
        dims = torch.utils._pytree.tree_leaves(named)
        return not dims or any(not isinstance(d, int) or d % source.ndim in axes for d in dims)
    # A copy that is needless for a batch of one is a view there, and shares the writes to either.
    return (
        name in _MAY_COPY
        and isinstance(result, torch.Tensor)
        and result.dtype == source.dtype
        and not torch._C._is_alias_of(result, source)  # type: ignore[attr-defined]
        and (may_be_written(result, assigned) or may_be_written(source, assigned))
    )

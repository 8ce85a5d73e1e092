"""Compiles one module's `forward`, and tells the user about whatever Dynamo leaves to PyTorch."""

import itertools
import logging
import os
import re
import traceback
import warnings
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch

from ortbridge.backend import compile_graph, progress
from ortbridge.backend.caching.frames import Frames
from ortbridge.options import Options
from ortbridge.torch_internals import (
    TORCH_FOLDER,
    global_module_hooks,
    ignored_logger_methods,
    is_error_of_traced_operator,
    is_traced,
    wait_for_other_tracers,
)
from ortbridge.torch_internals.argument_sizes import FreeSizes, only_arguments_vary
from ortbridge.torch_internals.batch_of_one import BatchOfOne
from ortbridge.torch_internals.graph_breaks import GraphBreak, compile_watched
from ortbridge.torch_internals.short_cuts import ShortCuts
from ortbridge.user_code import calling_line

# Modes, sizes of 1 and optional arguments each double the graphs that an ordinary script needs.
GRAPHS_PER_MODULE = 64

_DYNAMO_CONFIG = {
    "recompile_limit": GRAPHS_PER_MODULE,
    # Otherwise a hook that is added after the first call never fires.
    "skip_nnmodule_hook_guards": False,
    # Otherwise a module that counts its steps is compiled at each one.
    "allow_unspec_int_on_nn_module": True,
    "capture_dynamic_output_shape_ops": True,
    # Otherwise a checkpointed block that changes any Python object is not compiled at all.
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
}

# Breaks for the sake of Python alone: the arithmetic on both sides is still compiled.
_PYTHON_ONLY = re.compile(
    r"generic_jump|Data-dependent branch|Tensor\.(item|tolist)|builtin operator `print`"
    r"|_dynamo\.graph_break|DDPOptimizer"
)
_LIMIT = re.compile("recompile[ _]limit")
_FSDP_FOLDER = os.path.join(TORCH_FOLDER, "distributed", "fsdp")

# Is given the keyword arguments of a call.
FreeSizesOf = Callable[[dict[str, Any]], FreeSizes]

_serial = itertools.count()
# Dynamo remembers the functions that it gave up on, and does not show them to the next module.
_skipped: dict[tuple[str, int | None], GraphBreak] = {}


class LeftToPyTorch(RuntimeError):
    """What `strict=True` raises for code that Dynamo does not compile."""


def _enter(
    forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], hooks: str
) -> Any:
    # Dynamo does not notice a new hook for all modules, but it guards a string that is read.
    hooks.strip()
    return forward(*args, **kwargs)


def _advisory_log_methods() -> set[Callable[..., Any]]:
    """transformers gives these to every logger, and calls them where Dynamo cannot resume."""
    names = ("warning_once", "info_once", "warning_advice")
    added = {getattr(logging.Logger, name) for name in names if hasattr(logging.Logger, name)}
    return added | ignored_logger_methods()


class _Converter:
    """What Dynamo calls for one module. It must not hold the module, nor the `CompiledForward`."""

    def __init__(
        self, name: str, code: CodeType, options: dict[str, Any], free: FreeSizesOf | None
    ) -> None:
        self._free = free
        self._name = name
        self._batch_of_one = BatchOfOne()
        self._entry_name = code.co_name
        self._options = options
        self._frames = Frames(name, options, GRAPHS_PER_MODULE)

    def backend(self) -> Callable[..., Any]:
        def ortbridge(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            self._batch_of_one.check(graph)
            options = Options.parse(self._options)
            entry, call = compile_graph(graph, inputs, options, name=self._name)
            self._frames.note_graph(entry)
            return call

        return ortbridge  # Dynamo's errors quote this name.

    def __call__(self, dynamo: Callable[..., Any], frame: Any, earlier: Any, state: Any) -> Any:
        def trace() -> Any:
            with progress.shown(self._name):
                return dynamo(frame, earlier, state)

        if frame.f_code.co_name != self._entry_name:
            return trace()
        free = self._free and self._free(frame.f_locals["kwargs"])

        def trace_entry() -> Any:
            with only_arguments_vary(free):
                return trace()

        def convert() -> Any:
            return self._batch_of_one.convert(frame, trace_entry, free.from_one if free else "")

        return self._frames.convert(dynamo, frame, state, convert)


class CompiledForward:
    """Calls a module's bound `forward` through the backend, with a budget of graphs of its own."""

    def __init__(self, name: str, options: dict[str, Any], free: FreeSizesOf | None = None) -> None:
        options = dict(options)
        dynamic = options.pop("dynamic", None)
        # Dynamo keeps its graphs, and what it has learnt of varying sizes, with the code object.
        code = _enter.__code__.replace(co_name=f"{name}_{next(_serial)}")
        self._reporter = _Reporter(name, Options.parse(options).strict)
        converter = _Converter(name, code, options, free)
        entry = FunctionType(code, {"__name__": __name__, "__builtins__": __builtins__})
        self._short_cuts = ShortCuts(entry)
        self._compiled = compile_watched(
            self,
            entry,
            converter.backend(),
            self._reporter,
            converter,
            dynamic,
            self._short_cuts,
            **_DYNAMO_CONFIG,
            ignore_logger_methods=_advisory_log_methods(),
        )

    def advise(self, advice: str) -> None:
        """Ends the report of what Dynamo leaves, if there is one, with a cause known beforehand."""
        self._reporter.advice = advice

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_traced():
            return forward(*args, **kwargs)
        wait_for_other_tracers()
        hooks = global_module_hooks()
        variables = {"forward": forward, "args": args, "kwargs": kwargs, "hooks": hooks}
        if converted := self._short_cuts.find(variables):
            return converted(forward, args, kwargs, hooks)
        failure = None
        try:
            result = self._compiled(forward, args, kwargs, hooks)
        except Exception as error:
            if not is_error_of_traced_operator(error):
                raise
            failure = error
        finally:
            expected_to_raise, self._reporter.raising = self._reporter.raising, None
        if failure is not None:
            forward(*args, **kwargs)  # Most likely this raises the model's own error.
            raise failure
        if expected_to_raise:
            self._reporter.report(expected_to_raise)
        return result


class _Reporter:
    def __init__(self, name: str, strict: bool) -> None:
        self.name = name
        self.strict = strict
        # Of a break, and of the limit of graphs: the first must not silence the second.
        self.has_warned = {False: False, True: False}
        self.advice = ""
        # No loss if the call does raise, so the report waits for its end.
        self.raising: GraphBreak | None = None

    def __call__(self, breaks: list[GraphBreak]) -> None:
        for graph_break in breaks:
            if (
                graph_break.skipped
                and graph_break.skipped.co_filename != __file__
                and not self.strict
            ):
                for _, _, line in graph_break.skipped.co_lines():
                    _skipped[graph_break.skipped.co_filename, line] = graph_break
        if breaks and breaks[0].raises:
            self.raising = breaks[0]
        elif loss := next(filter(None, map(_loss_in, breaks)), None):
            self.report(loss)

    def report(self, graph_break: GraphBreak) -> None:
        is_at_limit = bool(_LIMIT.search(graph_break.reason))
        if self.has_warned[is_at_limit]:
            return
        message = f"ortbridge: Dynamo leaves part of {self.name} to PyTorch{_describe(graph_break)}"
        if self.name.startswith("FSDP"):
            message += " A loop over FSDP units cannot be compiled, but the units themselves are."
        if self.advice:
            message += f" {self.advice}"
        if self.strict:
            raise LeftToPyTorch(f"{message}\nDrop strict=True to let PyTorch run it.")
        self.has_warned[is_at_limit] = True
        warnings.warn(message, stacklevel=1)


def _loss_in(graph_break: GraphBreak) -> GraphBreak | None:
    """The break, or an earlier one that it runs into, if arithmetic may be left to PyTorch."""
    if graph_break.skipped:
        return graph_break
    for frame in graph_break.stack:
        if earlier := _skipped.get((frame.filename, frame.lineno)):
            return earlier
    if any(frame.filename.startswith(_FSDP_FOLDER) for frame in graph_break.stack):
        return None  # ORTModule compiles the parts between FSDP's hooks one by one.
    # Dynamo cannot resume inside PyTorch's own modules, so a Sequential around a break is lost.
    inside_torch = any(_is_torchs(frame) and frame.name == "forward" for frame in graph_break.stack)
    return graph_break if inside_torch or not _PYTHON_ONLY.search(graph_break.reason) else None


def _is_torchs(frame: traceback.FrameSummary) -> bool:
    return frame.filename.startswith(TORCH_FOLDER)


def _describe(graph_break: GraphBreak) -> str:
    own = [f for f in graph_break.stack if not _is_torchs(f) and f.filename != __file__]
    if own:
        place = f" ({own[-1].filename}:{own[-1].lineno}, in {own[-1].name})"
    else:
        inner = [f.filename for f in graph_break.stack if _is_torchs(f)][-1:]
        inside = "".join(f", inside torch/{path.removeprefix(TORCH_FOLDER)}" for path in inner)
        place = f" (the call at {calling_line()}{inside})"
    reason = graph_break.reason.strip().splitlines()[0].rstrip(".")
    if _LIMIT.search(reason):
        reason = (
            f"it has made {GRAPHS_PER_MODULE} graphs, and this call needs another. "
            'Run with TORCH_LOGS="recompiles" to see what keeps changing'
        )
    if graph_break.skipped:
        whole = (
            "the model"
            if graph_break.skipped.co_filename == __file__
            else graph_break.skipped.co_name
        )
        extent = f"That leaves all of {whole}, but for inner calls that Dynamo can take up."
    else:
        extent = "That leaves this step, and any of PyTorch's own modules that hold it."
    return f"{place}: {reason}. {extent}"

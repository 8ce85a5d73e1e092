"""Hears of the code that Dynamo leaves out, of which it tells a backend nothing."""

import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ortbridge.torch_internals.cache_entries import CacheEntries
from ortbridge.torch_internals.releases import rely_on, warn_if_untested
from ortbridge.torch_internals.short_cuts import ShortCuts

_SKIP_PREFIX = "Dynamo decided to skip the frame while tracing: "
# A function with no operator in it loses nothing.
_EMPTY_FUNCTION = "no content in function call"


@dataclass(frozen=True)
class GraphBreak:
    """A place where Dynamo broke a graph, or gave up on the whole of the function `skipped`."""

    reason: str
    stack: list[traceback.FrameSummary]
    skipped: CodeType | None = None
    # The function seems to raise an exception of its own. It is skipped for this call only.
    raises: bool = False


def _ddp_config() -> dict[str, Any]:
    """Dynamo splits a graph at DDP's buckets, and fails if they are smaller than its first."""
    ddp = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
    if ddp is not None and ddp.bucket_bytes_cap < torch.distributed._DEFAULT_FIRST_BUCKET_BYTES:
        return {"optimize_ddp": False}
    return {}


def _skip_only_this_call(result: Any) -> None:
    """Otherwise one bad batch, or one count of FLOPs, would send all later calls to PyTorch."""
    rely_on(result, "frame_exec_strategy", "apply_to_code")
    skip = type(result.frame_exec_strategy.cur_action).SKIP
    result.frame_exec_strategy = type(result.frame_exec_strategy)(skip, skip)
    result.apply_to_code = False


def _convert_with_reason(convert: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Dynamo's result for a frame, with the `skip_reason` that torch 2.10 leaves out."""
    from torch._dynamo import convert_frame, exc, types

    if hasattr(types.ConvertFrameReturn, "skip_reason"):
        return convert(*args, **kwargs)
    rely_on(convert_frame, "compile_frame", "compile_lock")
    reason = "dispatch mode" if is_in_torch_dispatch_mode(include_infra_modes=False) else ""

    def noting(*args: Any, **kwargs: Any) -> Any:
        nonlocal reason
        try:
            return compile_frame(*args, **kwargs)
        except exc.SkipFrame as error:
            reason = _SKIP_PREFIX + str(error)
            raise

    with convert_frame.compile_lock:
        compile_frame, convert_frame.compile_frame = convert_frame.compile_frame, noting
        try:
            result = convert(*args, **kwargs)
        finally:
            convert_frame.compile_frame = compile_frame
    result.skip_reason = None if result.guarded_code else reason
    return result


def _calls_only_its_graph(result: Any) -> bool:
    return any(
        name.startswith("__compiled_fn") for name in result.guarded_code.code.co_names
    ) and not any(name.startswith("__resume_at") for name in result.guarded_code.code.co_names)


def compile_watched(
    owner: object,
    function: Callable[..., Any],
    backend: Callable[..., Any],
    on_breaks: Callable[[list[GraphBreak]], None],
    around: Callable[..., Any],
    dynamic: bool | None,
    short_cuts: ShortCuts,
    **dynamo_config: Any,
) -> Callable[..., Any]:
    """`torch.compile`, with a report on each frame that Dynamo converts.

    A backend hears nothing of the code that Dynamo leaves out. `on_breaks` does, before that code
    runs, and nothing is cached if it raises. `dynamo_config` holds while a frame is converted.
    The graphs are freed with `owner`. `around` is given Dynamo's callback and its arguments, and
    converts the frame. `short_cuts` gets each graph that is all of `function`.
    """
    from torch._dynamo import config, eval_frame, utils

    warn_if_untested()
    rely_on(config, *dynamo_config)
    rely_on(utils, "counters", "graph_break_reasons")
    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    context: Any = eval_frame.optimize(
        backend, dynamic=dynamic, **({"isolate_recompiles": True} if can_isolate else {})
    )
    if isinstance(context, eval_frame._NullDecorator):  # TORCHDYNAMO_DISABLE is set.
        return function
    rely_on(context, "callback")
    convert = context.callback

    entries = CacheEntries(owner, backend)

    def failures() -> int:
        return utils.counters["frames"]["total"] - utils.counters["frames"]["ok"]

    def watched(frame: Any, *arguments: Any) -> Any:
        known_breaks, known_failures = len(utils.graph_break_reasons), failures()
        known_reasons = utils.counters["unimplemented"].copy()
        with config.patch(**dynamo_config, **_ddp_config()):
            result = _convert_with_reason(functools.partial(around, convert), frame, *arguments)
        breaks = [
            GraphBreak(b.reason, b.user_stack) for b in utils.graph_break_reasons[known_breaks:]
        ]
        code, skip_reason = frame.f_code, result.skip_reason or ""
        place = [traceback.FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)]
        if failures() > known_failures:
            reason = [*(utils.counters["unimplemented"] - known_reasons)] or ["tracing failed"]
            if reason[-1].startswith("Observed exception"):
                _skip_only_this_call(result)
                breaks = [GraphBreak(reason[-1], place, raises=True)]
            else:
                breaks.append(GraphBreak(reason[-1], place, code))
        elif "dispatch mode" in skip_reason:
            _skip_only_this_call(result)
            breaks.append(GraphBreak("a TorchDispatchMode is active", place))
        elif skip_reason.startswith(_SKIP_PREFIX) and _EMPTY_FUNCTION not in skip_reason:
            breaks.append(GraphBreak(skip_reason.removeprefix(_SKIP_PREFIX), place, code))
        on_breaks(breaks)
        if result.guarded_code:
            entries.add(result.guarded_code)
            if code is function.__code__ and not breaks and _calls_only_its_graph(result):
                short_cuts.add(result.guarded_code)
        return result

    # Dynamo follows this chain to tell whose cache entries are whose.
    watched._torchdynamo_orig_backend = convert  # type: ignore[attr-defined]
    context.callback = watched
    return context(function)


@contextlib.contextmanager
def watch_dynamo() -> Iterator[list[GraphBreak]]:
    """Collects the breaks of all that Dynamo converts, whoever compiled it."""
    from torch._dynamo import convert_frame, utils

    rely_on(convert_frame, "_compile")
    rely_on(utils, "graph_break_reasons")
    breaks: list[GraphBreak] = []
    convert = convert_frame._compile

    def watched(code: CodeType, *args: Any, **kwargs: Any) -> Any:
        known = len(utils.graph_break_reasons)
        try:
            result = _convert_with_reason(convert, code, *args, **kwargs)
        except Exception as error:
            breaks.append(
                GraphBreak(str(error), list(getattr(error, "real_stack", None) or []), code)
            )
            raise
        breaks.extend(GraphBreak(b.reason, b.user_stack) for b in utils.graph_break_reasons[known:])
        if result.guarded_code is None:
            reason = result.skip_reason or "Dynamo gave no reason"
            if _EMPTY_FUNCTION not in reason and "No ops traced" not in reason:
                breaks.append(GraphBreak(reason.removeprefix(_SKIP_PREFIX), [], code))
        return result

    convert_frame._compile = watched
    try:
        yield breaks
    finally:
        convert_frame._compile = convert

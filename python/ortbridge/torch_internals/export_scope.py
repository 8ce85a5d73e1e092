"""All that is changed in PyTorch while a model is exported.

torch.export makes its changes for the whole process. Here they hold for the exporting thread alone.
"""

import builtins
import contextlib
import functools
import logging
import math
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ortbridge.torch_internals import tracing_lock
from ortbridge.torch_internals.releases import rely_on


@contextlib.contextmanager
def export_scope() -> Iterator[None]:
    from torch._decomp import decompositions
    from torch.export import _trace
    from torch.fx import _symbolic_trace
    from torch.fx.experimental import _config

    def plain_lstm(*_: object) -> Any:
        return decompositions.one_layer_lstm

    with tracing_lock(), torch.no_grad(), contextlib.ExitStack() as stack:
        # Otherwise an example with a batch of one gives a graph for batches of one.
        stack.enter_context(_config.patch(backed_size_oblivious=True))  # type: ignore[attr-defined]
        patcher = _symbolic_trace._Patcher
        replacements: list[tuple[Any, str, Callable[..., Any]]] = [
            # This turns oneDNN, NNPACK and cuDNN off. The next three do what that is done for.
            (_trace, "_ignore_backend_decomps", contextlib.nullcontext),
            (decompositions, "select_one_layer_lstm_function", plain_lstm),
            *((torch._C, name, _unguarded(getattr(torch._C, name))) for name in _CHOICES),
            (_trace, "_override_builtin_ops", _builtins_for_tensors),
            (patcher, "patch_method", functools.partial(_patch_method, patcher.patch_method)),
        ]
        for owner, name, replacement in replacements:
            stack.enter_context(_replaced(owner, name, replacement))
        yield


@contextlib.contextmanager
def marked_as_compiling() -> Iterator[None]:
    """Dynamo sets this too. Without it, a trace makes compiled calls raise in all threads."""
    rely_on(torch.compiler, "_is_compiling_flag")
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


@contextlib.contextmanager
def quiet_guards() -> Iterator[None]:
    """Dynamo logs a page for an error that it then raises."""
    log, owner = logging.getLogger("torch._guards"), threading.get_ident()

    def is_of_another_thread(_: logging.LogRecord) -> bool:
        return threading.get_ident() != owner

    log.addFilter(is_of_another_thread)
    try:
        yield
    finally:
        log.removeFilter(is_of_another_thread)


def _for_this_thread(new: Callable[..., Any], old: Callable[..., Any]) -> Callable[..., Any]:
    owner = threading.get_ident()

    def chosen(*args: Any, **kwargs: Any) -> Any:
        # Dynamo reads this in a branch of torch.cond. It needs the lock, so it is in this thread.
        is_ours = torch.compiler.is_dynamo_compiling() or threading.get_ident() == owner
        return (new if is_ours else old)(*args, **kwargs)

    return chosen


@contextlib.contextmanager
def _replaced(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    rely_on(owner, name)
    original = getattr(owner, name)
    setattr(owner, name, _for_this_thread(replacement, original))
    try:
        yield
    finally:
        setattr(owner, name, original)


# Of the library for a convolution, and of the memory order that it gives.
_CHOICES = ("_select_conv_backend", "_conv_determine_backend_memory_format")


def _unguarded(choose: Callable[..., Any]) -> Callable[..., Any]:
    """The choice depends on sizes, and a file is right whichever it is."""

    def unguarded(*args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs["input"]
        sizes = getattr(getattr(x, "fake_mode", None), "shape_env", None)
        with sizes.suppress_guards() if sizes else contextlib.nullcontext():
            return choose(*args, **kwargs)

    return unguarded


@contextlib.contextmanager
def _builtins_for_tensors() -> Iterator[None]:
    """These three would otherwise fix the value of a dynamic size."""
    from torch._export import non_strict_utils

    rely_on(non_strict_utils, "_tensor_min_max")

    def symbolic(plain: Callable[..., Any], on_tensors: Callable[..., Any]) -> Callable[..., Any]:
        extreme = non_strict_utils._tensor_min_max
        return functools.partial(extreme, real_callable=plain, tensor_callable=on_tensors)

    with (
        _dynamo_knowing_max(),
        _replaced(builtins, "max", symbolic(max, torch.maximum)),
        _replaced(builtins, "min", symbolic(min, torch.minimum)),
        _replaced(math, "pow", operator.pow),
    ):
        yield


@contextlib.contextmanager
def _dynamo_knowing_max() -> Iterator[None]:
    """Dynamo traces a branch of torch.cond, and takes any function that is not `max` for `min`."""
    from torch._dynamo.variables import builtin

    vars(builtin).update(max=max, min=min)
    try:
        yield
    finally:
        del vars(builtin)["max"], vars(builtin)["min"]


def _patch_method(
    patch: Callable[..., None], patcher: Any, cls: type, name: str, new: Any, **settings: Any
) -> None:
    """A tracer takes over the calls and the attributes of all modules."""
    scoped = functools.update_wrapper(_for_this_thread(new, getattr(cls, name)), new)
    patch(patcher, cls, name, scoped, **settings)

"""The only module that may import PyTorch's private APIs: look here first when PyTorch changes."""

import inspect
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch.utils import _pytree as pytree  # noqa: F401

# The two exporters behind torch.onnx.export. The default one needs onnxscript, which is optional,
# so these import when they are called.


def _symbolics(name: str, kind: str) -> dict[int, Callable[..., Any]]:
    from torch.onnx._internal.torchscript_exporter.registration import registry

    group = registry.get_function_group(name)
    return {} if group is None else dict(getattr(group._functions, kind))


def built_in_symbolics(name: str) -> dict[int, Callable[..., Any]]:
    """The TorchScript exporter's own translations of an operator, by opset."""
    return _symbolics(name, "_base")


def custom_symbolics(name: str) -> dict[int, Callable[..., Any]]:
    """The translations given to `register_custom_op_symbolic` for an operator, by opset."""
    return _symbolics(name, "_overrides")


def onnx_element_type(dtype: torch.dtype) -> int:
    from torch.onnx._internal.torchscript_exporter._type_utils import JitScalarType

    return int(JitScalarType.from_dtype(dtype).onnx_type())


def dtype_of_onnx_element_type(element_type: int) -> torch.dtype:
    from torch.onnx._internal.exporter._core import _TORCH_DTYPE_TO_ONNX

    return next(dtype for dtype, known in _TORCH_DTYPE_TO_ONNX.items() if known == element_type)


def onnx_registry_class() -> Any:
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    return ONNXRegistry


def onnx_recorder() -> Any:
    """What collects the nodes of the translation that the default exporter is running."""
    from torch.onnx._internal.exporter import _core

    return _core.current_tracer


def onnx_symbolic_tensor(opset: Any) -> Any:
    from torch.onnx._internal.exporter._tensors import SymbolicTensor

    return SymbolicTensor(opset)


def compiled_graph_count() -> int:
    """How many graphs Dynamo has given to backends in this process."""
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


def import_compilers() -> None:
    """Loads what torch.compile, torch.export and the exporters load at their first use."""
    import torch._dynamo
    import torch._inductor.compile_fx
    import torch.export._trace
    import torch.onnx._internal.exporter._compat  # noqa: F401


@dataclass(frozen=True)
class Lapse:
    """A place where Dynamo broke a graph, or gave up on the whole of the function `skipped`."""

    reason: str
    stack: list[traceback.FrameSummary]
    skipped: CodeType | None = None


def compile_watched(
    function: Callable[..., Any],
    backend: Callable[..., Any],
    on_lapses: Callable[[list[Lapse]], None],
    **dynamo_config: Any,
) -> Callable[..., Any]:
    """`torch.compile`, with a report on each frame that Dynamo converts.

    A backend hears nothing of the code that Dynamo leaves out. `on_lapses` does, before that code
    runs, and nothing is cached if it raises. `dynamo_config` holds while a frame is converted.
    """
    from torch._dynamo import config, eval_frame, utils

    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    context: Any = eval_frame.optimize(
        backend, **({"isolate_recompiles": True} if can_isolate else {})
    )
    if not hasattr(context, "callback"):  # TORCHDYNAMO_DISABLE is set.
        return function
    convert = context.callback

    def failures() -> int:
        return utils.counters["frames"]["total"] - utils.counters["frames"]["ok"]

    def watched(frame: Any, *arguments: Any) -> Any:
        known_breaks, known_failures = len(utils.graph_break_reasons), failures()
        known_reasons = utils.counters["unimplemented"].copy()
        with config.patch(**dynamo_config):
            result = convert(frame, *arguments)
        lapses = [Lapse(b.reason, b.user_stack) for b in utils.graph_break_reasons[known_breaks:]]
        if failures() > known_failures:
            code = frame.f_code
            reasons = [*(utils.counters["unimplemented"] - known_reasons)] or ["tracing failed"]
            place = traceback.FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)
            lapses.append(Lapse(reasons[-1], [place], code))
        on_lapses(lapses)
        return result

    # Dynamo follows this chain to tell whose cache entries are whose.
    watched._torchdynamo_orig_backend = convert  # type: ignore[attr-defined]
    context.callback = watched
    return context(function)  # type: ignore[no-any-return]


def ignored_logger_methods() -> set[Callable[..., Any]]:
    from torch._dynamo import config

    return config.ignore_logger_methods


def process_group_named(name: str) -> Any:
    from torch.distributed.distributed_c10d import _resolve_process_group

    return _resolve_process_group(name)  # type: ignore[arg-type]


def is_compiled_module(module: torch.nn.Module) -> bool:
    from torch._dynamo.eval_frame import OptimizedModule

    return isinstance(module, OptimizedModule)

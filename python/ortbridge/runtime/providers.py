"""Chooses execution providers for a device, and keeps their own CUDA work in step with PyTorch."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from ortbridge import _core
from ortbridge.runtime import engine, gpu, plugins

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
_ON_CUDA = (CUDA, "TensorrtExecutionProvider")
# ONNX Runtime reads a null stream as "make your own". CUDA has this other name for the default one.
_LEGACY_STREAM = 1

Provider = tuple[str, dict[str, str]]
Name = str | os.PathLike[str]
Requested = Sequence[Name | tuple[Name, Mapping[str, Any]]] | None
Result = TypeVar("Result")


def available() -> list[str]:
    engine.start()
    return _core.available_providers()


def checked(requested: Requested) -> list[Provider]:
    """The `providers` option as pairs of a name and its options. Each must be present."""
    return [_checked(entry) for entry in requested or ()]


def _checked(entry: object) -> Provider:
    match entry:
        case str() | os.PathLike() as name:
            options = {}
        case (str() | os.PathLike() as name, Mapping() as given):
            options = {str(key): str(value) for key, value in given.items()}
        case _:
            raise TypeError(
                f"ortbridge: a provider is a name, or a pair of a name and a dict of options, "
                f"not {entry!r}."
            )
    if found := str(name) if name in available() else plugins.provider_for(name, options):
        return found, options
    advice = " Install onnxruntime-gpu in place of onnxruntime." if name in _ON_CUDA else ""
    raise ValueError(
        f"ortbridge: this ONNX Runtime has no {name}. "
        f"It has {', '.join([*available(), *plugins.installed()])}.{advice}"
    )


def warn_of_idle(names: Sequence[str]) -> None:
    for name in names:
        warnings.warn(
            f"ortbridge: {name} takes no node of a graph, so all of that runs on other providers.",
            stacklevel=1,
        )


def uses_cuda(chosen: Sequence[Provider]) -> bool:
    return any(name in _ON_CUDA for name, _ in chosen)


def refusal(device: torch.device, requested: Requested = None) -> str | None:
    """Why tensors on `device` have to stay in PyTorch, if they do."""
    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip:
        return f"ONNX Runtime cannot read tensors on {device}"
    if CUDA not in available():
        return (
            "this ONNX Runtime cannot read CUDA tensors: "
            "run `pip uninstall onnxruntime` and `pip install onnxruntime-gpu`"
        )
    if requested and not uses_cuda(checked(requested)):
        return f"none of the chosen providers reads tensors on {device}: add {CUDA}"
    return None


def choose(requested: Requested, device: torch.device) -> list[Provider]:
    """The providers of a session whose tensors are on `device`. The user's own options win."""
    chosen = checked(requested) or [(CUDA if device.type == "cuda" else CPU, {})]
    if uses_cuda(chosen):
        gpu.load_provider_libraries()
    chosen = [(name, _defaults(name, device) | options) for name, options in chosen]
    for _, options in chosen:
        # Unlike InferenceSession, the C API ignores a stream unless it is told that there is one.
        if options.get("user_compute_stream", "0") != "0":
            options.setdefault("has_user_compute_stream", "1")
    return chosen


def _defaults(name: str, device: torch.device) -> dict[str, str]:
    options = {}
    if name == CUDA:
        # ONNX Runtime rounds float32 products to TF32 unless told not to; PyTorch only when told.
        options["use_tf32"] = str(int(torch.backends.cuda.matmul.fp32_precision == "tf32"))
    if name in _ON_CUDA and device.type == "cuda":
        stream = torch.cuda.current_stream(device)
        options["device_id"] = str(stream.device.index)
        options["user_compute_stream"] = str(stream.cuda_stream or _LEGACY_STREAM)
    return options


def operator_set(chosen: Sequence[Provider]) -> str:
    """Which operators a graph for these providers is written in, if its tensors lie on the host."""
    return {CPU: "native", CUDA: "contrib"}.get(chosen[0][0], "standard")


def target_on(device: torch.device, chosen: Sequence[Provider]) -> _core.Target:
    """Our CUDA operators work on PyTorch's own CUDA tensors, and on no copy of the provider's."""
    if device.type == "cuda" and chosen[0][0] == CUDA:
        return _core.Target(_core.Device.cuda, _core.OperatorSet.native)
    return host_target(operator_set(chosen))


def host_target(operators: str) -> _core.Target:
    return _core.Target(_core.Device.cpu, _core.OperatorSet[operators])


def optimizer_level(chosen: Sequence[Provider]) -> int:
    """How much ONNX Runtime should rewrite our graph for these providers.

    A native graph is already as we want it. OpenVINO has its own optimizer, and cannot read a graph
    in which ONNX Runtime's has turned an output into a constant.
    """
    return (
        0 if operator_set(chosen) == "native" or chosen[0][0] == "OpenVINOExecutionProvider" else 99
    )


def in_stream_order(run: Callable[..., Result], device: torch.device) -> Callable[..., Result]:
    """Wraps the call of a session that was just made with `choose`, so that any stream may call it.

    A session keeps the stream that was current when it was made. A run returns when its work is
    done, so only the start has to wait for another stream.
    """
    if device.type != "cuda":
        return run
    own = torch.cuda.current_stream(device)

    def ordered(*arguments: Any) -> Result:
        current = torch.cuda.current_stream(device)
        if current == own:
            # The provider makes its own device the current one, and leaves it so.
            with torch.cuda.device(device):
                return run(*arguments)
        own.wait_stream(current)
        # Inputs may be copied, and outputs allocated, on the way in.
        with torch.cuda.stream(own):
            results = run(*arguments)
        current.wait_stream(own)
        for result in results if isinstance(results, list | tuple) else ():
            if isinstance(result, torch.Tensor) and result.is_cuda:
                result.record_stream(current)
        return results

    return ordered

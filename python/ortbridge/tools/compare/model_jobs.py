"""What the jobs of both commands do first: build the model, and get eager's answer."""

from collections.abc import Callable
from typing import Any

import torch

from ortbridge.tools import model_state, workload
from ortbridge.tools.compare.settings import Settings
from ortbridge.tools.messages import UsageError, one_line
from ortbridge.tools.outputs import differentiable, named_tensors


def build(settings: Settings) -> workload.Workload:
    built = workload.load(settings.model, train=settings.train, device=settings.device)
    if settings.threads is not None:
        torch.set_num_threads(settings.threads)
    return built


def on_gpu(built: workload.Workload) -> bool:
    return any(tensor.is_cuda for tensor in built.inputs())


def state_keeper(built: workload.Workload) -> Callable[[], None]:
    """Returns what undoes a call's writes to the inputs and buffers, and seeds the next call."""
    module = built.model if isinstance(built.model, torch.nn.Module) else None
    put_back = model_state.snapshot(module, built.inputs())

    def restore() -> None:
        torch.manual_seed(0)
        put_back()

    restore()
    return restore


def describe(settings: Settings) -> dict[str, Any]:
    """Facts for the report. It fails for a model that eager itself cannot run."""
    import onnxruntime

    built = build(settings)
    try:
        with torch.set_grad_enabled(settings.train):
            result = built.model(*built.args, **built.kwargs)
    except Exception as error:
        raise UsageError(f"{settings.model} fails in eager PyTorch: {one_line(error)}") from error
    if not named_tensors(result):
        raise UsageError(f"{settings.model} returns no tensor")
    if settings.train and not differentiable(result):
        raise UsageError(f"{settings.model} has nothing to train: no output requires a gradient")
    weights = built.model.parameters() if isinstance(built.model, torch.nn.Module) else ()
    # Azure's provider calls a remote service and computes nothing.
    providers = [p for p in onnxruntime.get_available_providers() if not p.startswith("Azure")]
    return {
        "weights_mb": sum(weight.nbytes for weight in weights) / 1e6,
        "inputs": [f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in built.inputs()],
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "providers": providers,
        "main_provider": "CUDAExecutionProvider" if on_gpu(built) else "CPUExecutionProvider",
        "backends": torch.compiler.list_backends(exclude_tags=()),
    }

"""The ways to run a model, each as a call with no arguments whose answer was checked first."""

import copy
import functools
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

Call = Callable[[], Any]
PEERS = ("eager", "inductor", "onnxruntime")


def compiled(
    model: torch.nn.Module, name: str, freeze: bool = False, dynamic: bool | None = False
) -> Any:
    """A copy, as Inductor's freezing changes the model that it is given."""
    model = copy.deepcopy(model)
    if name == "eager":
        return model
    if name == "inductor":
        return torch.compile(model, dynamic=dynamic, options={"freezing": freeze})
    options: dict[str, Any] = {"strict": True, "freeze": freeze}
    return torch.compile(model, backend="ortbridge", dynamic=dynamic, options=options)


def stock_session(model: str | bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _exported(model: torch.nn.Module, x: torch.Tensor) -> Call:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        torch.onnx.export(model, (x,), path, input_names=["x"], verbose=False, external_data=False)
        session = stock_session(str(path))
    return lambda: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def _check(name: str, actual: torch.Tensor, expected: torch.Tensor, limit: float) -> None:
    error = float((actual - expected).norm() / expected.norm())
    if not error <= limit:
        raise AssertionError(f"{name} differs from eager by {error:.1e} of the answer's norm")


def inference(model: torch.nn.Module, x: torch.Tensor, peers: Collection[str]) -> dict[str, Call]:
    model.eval()
    calls: dict[str, Call] = {}
    for name in (*peers, "frozen", "live"):
        if name == "onnxruntime":
            try:
                calls[name] = _exported(model, x)
            except torch.onnx.OnnxExporterError:
                continue  # As for T5. The table shows the gap.
        else:
            run = compiled(model, name, freeze=name != "live")
            calls[name] = torch.no_grad()(functools.partial(run, x))
        # Dynamo reads this setting too, when it decides how to pass weights to the backend.
        with torch._inductor.config.patch(freezing=name == "inductor"), torch.no_grad():
            _check(name, calls[name](), model(x), 1e-4)
    return calls


def step(model: Any, x: torch.Tensor, slope: torch.Tensor) -> None:
    model.zero_grad()
    model(x).backward(slope)


def _gradients(model: Any, x: torch.Tensor, slope: torch.Tensor) -> torch.Tensor:
    step(model, x, slope)
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def without_dropout(model: torch.nn.Module) -> torch.nn.Module:
    """A copy in which only batch normalization is in training mode."""
    model = copy.deepcopy(model).eval()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train()
    return model


def training(model: torch.nn.Module, x: torch.Tensor, peers: Collection[str]) -> dict[str, Call]:
    with torch.no_grad():
        slope = torch.randn_like(model.eval()(x))
    # Dropout masks differ among contenders, so our gradients are checked without them.
    plain = without_dropout(model)
    actual = _gradients(compiled(plain, "ortbridge"), x, slope)
    # A ReLU whose input rounds to the other side of zero moves a gradient by this much.
    _check("ortbridge's gradient", actual, _gradients(plain, x, slope), 2e-2)
    model.train()
    names = [*(name for name in peers if name != "onnxruntime"), "ortbridge"]
    return {name: functools.partial(step, compiled(model, name), x, slope) for name in names}


def matrix_flops(model: torch.nn.Module, x: torch.Tensor, train: bool) -> int:
    """Of products, convolutions and attention, as written: no zeros skipped, no fast algorithm."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        copy.deepcopy(model).eval()(x)
    # Each product has two gradients. PyTorch's own count for a grouped convolution's is too high.
    return counter.get_total_flops() * (3 if train else 1)

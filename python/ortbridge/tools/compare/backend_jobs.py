"""The measurement of `compare backends`. It runs in a new process."""

import os
from collections.abc import Callable
from typing import Any

import torch

from ortbridge.tools.compare.accuracy import (
    TOLERANCE_16_BIT,
    judge_gradients,
    judge_outputs,
    tolerance_for,
)
from ortbridge.tools.compare.meters import PeakMemory, steady, timed
from ortbridge.tools.compare.model_jobs import build, on_gpu, state_keeper
from ortbridge.tools.compare.settings import Settings
from ortbridge.tools.outputs import cotangents, differentiable, named_tensors
from ortbridge.tools.workload import Workload
from ortbridge.torch_internals import compiled_graph_count

_FREEZE = {
    "inductor": {"freezing": True},
    "ortbridge": {"freeze": True},
    "onnxrt": {"freeze": True},
}


class Steps:
    """Runs the workload, eager or compiled: the forward pass, and in training the backward too."""

    def __init__(self, built: Workload, train: bool, mixed: bool) -> None:
        self._built = built
        self._train = train
        self._mixed = mixed
        self._device = "cuda" if on_gpu(built) else "cpu"
        self._restore = state_keeper(built)
        self._cotangents: list[torch.Tensor] = []
        weights = built.model.named_parameters() if isinstance(built.model, torch.nn.Module) else ()
        self._leaves = dict(weights) | {f"input {i}": t for i, t in enumerate(built.inputs())}

    def run(self, model: Callable[..., Any]) -> Any:
        autocast = torch.autocast(self._device, torch.bfloat16, enabled=self._mixed)
        if self._train:
            for leaf in self._leaves.values():
                leaf.grad = None
        with torch.set_grad_enabled(self._train), autocast:
            result = model(*self._built.args, **self._built.kwargs)
        if self._train:
            outputs = differentiable(result)
            self._cotangents = self._cotangents or cotangents(outputs)
            torch.autograd.backward(outputs, self._cotangents)
        return result

    def answer(
        self, model: Callable[..., Any]
    ) -> tuple[list[torch.Tensor], dict[str, torch.Tensor]]:
        """The outputs and gradients of one step from the first state."""
        self._restore()
        outputs = [tensor.detach().clone() for tensor in named_tensors(self.run(model)).values()]
        return outputs, {name: t.grad for name, t in self._leaves.items() if t.grad is not None}

    def is_random(self) -> bool:
        generator = torch.cuda if self._device == "cuda" else torch
        before = generator.get_rng_state()
        self.run(self._built.model)
        return not torch.equal(before, generator.get_rng_state())


def _judge(
    steps: Steps, model: Any, compiled: Any, tolerance: float | None, train: bool
) -> dict[str, Any]:
    # Each backend draws its own dropout masks, so such a model is judged in evaluation mode.
    random = steps.is_random()
    if random and isinstance(model, torch.nn.Module):
        model.eval()
        random = steps.is_random()
    expected, expected_gradients = steps.answer(model)
    actual, gradients = steps.answer(compiled)
    verdict = judge_outputs(actual, expected, tolerance)
    if train:
        verdict = judge_gradients(gradients, expected_gradients, tolerance) | verdict
    if random and "status" in verdict:
        verdict["status"] = "cannot be checked: the model draws random numbers"
    return verdict


def measure(settings: Settings, backend: str, mixed: bool, cache: str) -> dict[str, Any]:
    # An empty cache, so that the time to compile does not depend on earlier runs.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    built = build(settings)
    steps = Steps(built, settings.train, mixed)
    model = built.model
    if backend != "eager":
        options: Any = _FREEZE.get(backend) if settings.freeze else None
        if settings.quantizes(backend):
            options = (options or {}) | {"quantize": settings.quantize}
        model = torch.compile(model, backend=backend, options=options)

    memory = PeakMemory(on_gpu(built))
    first_s = timed(lambda: steps.run(model))[1]
    figures: dict[str, Any] = memory.read("compile")
    memory.restart()
    figures |= steady(lambda: steps.run(model), settings, "step") | memory.read("step")
    if backend == "eager":
        errors = {"max_abs_error": 0.0} | ({"max_grad_error": 0.0} if settings.train else {})
        return {name: value for name, value in figures.items() if "compile" not in name} | errors

    figures["compile_s"] = max(0.0, first_s - figures["step_ms"] / 1e3)
    figures["graphs"] = compiled_graph_count()
    if figures["graphs"] == 0:
        return figures | {"status": "Dynamo compiled nothing; `ortbridge explain` says why"}
    tolerance = tolerance_for(settings, backend)
    if mixed and tolerance is None:
        tolerance = TOLERANCE_16_BIT
    return figures | _judge(steps, built.model, model, tolerance, settings.train)

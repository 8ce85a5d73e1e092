"""Whether a contender's answer is eager's, and how far off it is."""

from collections.abc import Sequence
from typing import Any

import torch

from ortbridge.tools.compare.settings import Settings
from ortbridge.tools.outputs import absolute_errors

# Shares of a tensor's largest magnitude. They catch wrong answers; `verify` judges precision.
_TOLERANCE = {torch.float64: 1e-6, torch.float32: 1e-3}
TOLERANCE_16_BIT = 5e-2
_QUANTIZED = {"bfloat16": 0.1, "int8": 0.2, "int4": 0.8}


def tolerance_for(settings: Settings, contender: str) -> float | None:
    """None stands for that of each output's dtype."""
    if settings.tolerance is None and settings.quantizes(contender):
        return _QUANTIZED[str(settings.quantize)]
    return settings.tolerance


def _differences(actual: torch.Tensor, expected: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The errors, infinite where only one side is NaN, and the finite magnitudes expected."""
    wide = torch.complex128 if expected.is_complex() else torch.float64
    actual, expected = (t.detach().cpu().to_dense().to(wide) for t in (actual, expected))
    return absolute_errors(actual, expected), expected.abs().nan_to_num_(0, 0)


def _tolerance(tensor: torch.Tensor, chosen: float | None) -> float:
    if chosen is not None:
        return chosen
    if tensor.is_floating_point() or tensor.is_complex():
        return _TOLERANCE.get(tensor.real.dtype, TOLERANCE_16_BIT)
    return 0


def _mismatch(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], kind: str) -> str:
    if len(actual) != len(expected):
        return f"{len(actual)} {kind}s where eager has {len(expected)}"
    for i, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if ours.shape != theirs.shape:
            return f"{kind} {i} has shape {tuple(ours.shape)} and not {tuple(theirs.shape)}"
    return ""


def judge_outputs(
    actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], tolerance: float | None
) -> dict[str, Any]:
    """`max_abs_error`, and a `status` if the answer is wrong."""
    if fault := _mismatch(actual, expected, "output"):
        return {"status": f"wrong answer: {fault}"}
    verdict: dict[str, Any] = {"max_abs_error": 0.0}
    for i, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if theirs.numel() == 0:
            continue
        errors, sizes = _differences(ours, theirs)
        error = errors.max().item()
        verdict["max_abs_error"] = max(verdict["max_abs_error"], error)
        allowed = _tolerance(theirs, tolerance) * max(sizes.max().item(), 1e-4)
        # Doubles cannot tell large integers apart.
        unequal = allowed == 0 and not torch.equal(ours.cpu().long(), theirs.cpu().long())
        if error > allowed or unequal:
            verdict.setdefault("status", f"wrong answer: output {i} is off by {error:.3g}")
    return verdict


def judge_gradients(
    actual: dict[str, torch.Tensor], expected: dict[str, torch.Tensor], tolerance: float | None
) -> dict[str, Any]:
    """`max_grad_error`, and a `status` if a gradient is wrong.

    Gradients are judged by their norms, because one rounding can flip a ReLU and move a few
    elements far. A gradient that should be zero is noise, so the largest one sets a floor.
    """
    if missing := sorted(expected.keys() - actual.keys()):
        return {"status": f"wrong answer: no gradient for {missing[0]}"}
    largest, norms = 0.0, {}
    for name, theirs in expected.items():
        error = size = 0.0
        # In pieces: float64 copies of a large weight's gradient would not fit in memory.
        pieces = (t.to_dense().flatten().split(1 << 22) for t in (actual[name], theirs))
        for errors, sizes in map(_differences, *pieces) if theirs.numel() else ():
            largest = max(largest, errors.max().item())
            error += errors.square_().sum().item()
            size += sizes.square_().sum().item()
        norms[name] = error**0.5, size**0.5
    floor = 1e-2 * max((size for _, size in norms.values()), default=0)
    verdict: dict[str, Any] = {"max_grad_error": largest}
    for name, (error, size) in norms.items():
        if error > 4 * _tolerance(expected[name], tolerance) * max(size, floor):
            verdict.setdefault(
                "status", f"wrong answer: the gradient of {name} is off by {error:.3g}"
            )
    return verdict

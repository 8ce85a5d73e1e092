"""`verify`: does the compiled model give eager's answer, and if not, where does it first differ?"""

import contextlib
import math
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ortbridge.observers import observe
from ortbridge.tools.diagnosis.locate import locate
from ortbridge.tools.diagnosis.quantization_cost import (
    QuantizationCost,
    layer_errors,
    relative_errors,
)
from ortbridge.tools.diagnosis.referee import Difference, Referee
from ortbridge.tools.diagnosis.repro import write_repro
from ortbridge.tools.diagnosis.trial import GRADIENT, Trial, compiled_afresh, module_of

_DIFFERENCES_SHOWN = 5


@dataclass(repr=False)
class Verification:
    ok: bool
    outputs: int
    gradients: int
    differences: list[Difference]
    notes: list[str] = field(default_factory=list)
    # The first operator that differs, the user's line that calls it, and what was seen there.
    operator: str | None = None
    location: str | None = None
    explanation: str | None = None
    script: Path | None = None
    # Set if the option `quantize` is on. All else is about the model without it.
    quantization: QuantizationCost | None = None
    _headline: str = "ortbridge agrees with eager"

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        counts = f"outputs: {self.outputs}, gradients: {self.gradients}"
        lines = [f"{self._headline if self.ok else 'ortbridge differs from eager'} ({counts})."]
        lines += [f"  {difference}" for difference in self.differences[:_DIFFERENCES_SHOWN]]
        if (more := len(self.differences) - _DIFFERENCES_SHOWN) > 0:
            lines.append(f"  and {more} more")
        if self.operator is not None:
            lines.append(f"The first operator that differs is {self.operator}.")
            lines += [f"  {self.location}", f"  {self.explanation}"]
        if self.script is not None:
            lines.append(f"To see it again: python {self.script}")
        if self.quantization is not None:
            lines.append(repr(self.quantization))
        return "\n".join(lines + self.notes)


@contextlib.contextmanager
def _without_dropout(model: Any) -> Iterator[None]:
    """Evaluation mode, but for the layers that keep running statistics."""
    root = module_of(model)
    modules = [module for module in (root.modules() if root is not None else ()) if module.training]
    for module in modules:
        module.training = hasattr(module, "track_running_stats")
    try:
        yield
    finally:
        for module in modules:
            module.training = True


def _quantization_cost(
    trial: Trial, compiled: Any, referee: Referee, quantize: str
) -> QuantizationCost:
    torch.compiler.reset()
    with observe() as observer:
        errors = relative_errors(trial.run(compiled), referee.expected)
    layers = [x for graph in observer.graphs if graph.kind != "backward" for x in graph.layers]
    return QuantizationCost(quantize, errors, layer_errors(trial, layers))


def verify(
    model: Any,
    /,
    *args: Any,
    ortbridge_options: dict[str, Any] | None = None,
    ortbridge_repro: str | os.PathLike[str] | bool = True,
    **kwargs: Any,
) -> Verification:
    """Compares `model(*args, **kwargs)`, compiled, with eager, and leaves the model as it was.

    Outputs, writes to inputs and buffers, and gradients (unless they are off) are compared.
    `ortbridge_options` go to the backend. `ortbridge_repro` is the folder for the script that
    reproduces a difference: True for a new temporary one, False for no script.
    With the option `quantize`, the report also says what that costs, and which layers add most.
    Like `torch.compiler.reset`, this clears what has been compiled.
    """
    trial = Trial(model, args, kwargs)
    notes = []
    with contextlib.ExitStack() as stack:
        referee = Referee(trial)
        if not any(name.startswith("output") for name in referee.expected):
            notes.append("The model returns no tensor, so its result was not compared.")
        if referee.random and module_of(model) is not None:
            stack.enter_context(_without_dropout(model))
            referee = Referee(trial)
            if not referee.random:
                notes.append("Dropout was off, because ortbridge draws other masks than eager.")
        compiled = stack.enter_context(compiled_afresh(model, ortbridge_options))
        with observe(quantize=False) as observer:
            differences = referee.differences(compiled)
        options = observer.graphs[0].options.given() if observer.graphs else {}
        options.pop("dump_dir", None)
        options.pop("keep_precision", None)
        quantize, cost = options.pop("quantize", None), None
        if quantize and not differences:
            cost = _quantization_cost(trial, compiled, referee, quantize)
        if not observer.graphs:
            notes.append("No graph reached ortbridge. `explain` says why.")
        culprit = locate(trial, options, referee.random) if differences else None

    headline = Verification._headline if observer.graphs else "PyTorch ran all of the model"
    if differences and culprit is None and referee.random:
        differences = []
        headline += " up to the first random number"
        notes.append("The model draws random numbers: only what comes before them was compared.")
    elif differences and culprit is None:
        notes.append("Each graph agrees on its own. Does the model keep state between calls?")
    if cost is not None:
        headline += " before it is quantized"
        lost = [name for name, error in cost.errors.items() if not math.isfinite(error)]
        differences = [Difference(n, "quantized, it is finite in other places") for n in lost]
    names = referee.expected
    report = Verification(
        ok=not differences,
        outputs=sum(name.startswith("output") for name in names),
        gradients=sum(name.startswith(GRADIENT) for name in names),
        differences=differences,
        notes=notes,
        quantization=cost,
        _headline=headline,
    )
    if culprit is not None:
        report.operator, report.location = culprit.operator, culprit.location
        report.explanation = culprit.explanation
        if culprit.call is not None and ortbridge_repro is not False:
            folder = (
                tempfile.mkdtemp("", "ortbridge-") if ortbridge_repro is True else ortbridge_repro
            )
            comment = f"{culprit.operator} at {culprit.location}. {culprit.explanation}"
            report.script = write_repro(culprit.call, comment, options, Path(folder))
    return report

"""What the option `quantize` costs in accuracy, and which layers add most."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from ortbridge import _core
from ortbridge.backend.graph_compiler import GraphCompiler
from ortbridge.observers import Layer
from ortbridge.options import Options
from ortbridge.tools.diagnosis.trial import Answer, Trial, copy_of
from ortbridge.tools.outputs import differentiable
from ortbridge.torch_internals import pytree

_BACKWARD_PASSES = 3
_LAYERS_SHOWN = 5


@dataclass(frozen=True)
class LayerError:
    name: str
    format: str
    # An estimate of its part of the squared error. The shares add up to 1.
    share: float


@dataclass(repr=False)
class QuantizationCost:
    format: str
    # By output: the norm of its difference from eager's, over the norm of eager's.
    errors: dict[str, float]
    # The worst first.
    layers: list[LayerError] = field(default_factory=list)

    @property
    def error(self) -> float:
        return max(self.errors.values(), default=0.0)

    def __repr__(self) -> str:
        lines = [f"With quantize={self.format!r}, the relative error against eager is:"]
        worst = sorted(self.errors.items(), key=lambda entry: -entry[1])
        lines += [f"  {error:.2g} in {name}" for name, error in worst[:_LAYERS_SHOWN]]
        if self.layers:
            lines.append("These layers add most. The option keep_precision leaves one as it is.")
            lines += [
                f"  {layer.share:4.0%} {layer.name} ({layer.format})"
                for layer in self.layers[:_LAYERS_SHOWN]
            ]
        return "\n".join(lines)


def relative_errors(actual: Answer, expected: Answer) -> dict[str, float]:
    """Infinite where one side is finite and the other is not."""
    errors = {}
    for name, theirs in expected.items():
        if not (name.startswith("output") and theirs.is_floating_point() and name in actual):
            continue
        ours, finite = actual[name], theirs.isfinite()
        if ours.shape != theirs.shape or not torch.equal(ours.isfinite(), finite):
            errors[name] = math.inf
        elif size := theirs[finite].double().norm().item():
            errors[name] = (ours[finite].double() - theirs[finite]).norm().item() / size
    return errors


class _Probe(TorchFunctionMode):
    """Lets eager run, and beside each use of a quantized weight notes what our kernel would add."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        super().__init__()
        self._layers = {layer.identity: layer for layer in layers if layer.format}
        self._compiled: dict[str, Callable[[list[Any]], Any]] = {}
        # For each use, a zero that was added to its result, and its error.
        self.uses: list[tuple[Layer, torch.Tensor, torch.Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        leaves, structure = pytree.tree_flatten((args, kwargs or {}))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        layers = {i: self._layers[id(x)] for i, x in enumerate(tensors) if id(x) in self._layers}
        results, shape = pytree.tree_flatten(result)
        if not layers or len(tensors) < 2 or not (results and torch.is_tensor(results[0])):
            return result

        def first_result(*given: torch.Tensor) -> list[torch.Tensor]:
            rest = iter(given)
            filled = [next(rest) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
            positional, named = pytree.tree_unflatten(filled, structure)
            return pytree.tree_leaves(func(*positional, **named))[:1]

        forms = [(x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x for x in leaves]
        for place, layer in layers.items():
            with torch.no_grad():
                plain = [tensor.detach() for tensor in tensors]
                key = repr((func, forms, place, layer.format))
                if key not in self._compiled:
                    self._compiled[key] = _with_one_quantized(first_result, plain, place, layer)
                error = self._compiled[key](plain)[0] - results[0]
            zero = torch.zeros_like(results[0], requires_grad=True)
            results[0] = results[0] + zero
            self.uses.append((layer, zero, error))
        return pytree.tree_unflatten(results, shape)


def _with_one_quantized(
    function: Callable[..., Any], tensors: list[torch.Tensor], place: int, layer: Layer
) -> Callable[[list[Any]], Any]:
    module = make_fx(torch.func.functionalize(function))(*tensors)
    weight = module.graph.find_nodes(op="placeholder")[place].name
    request = _core.Quantization(layer.format or "", {weight: ""})
    return GraphCompiler(module, "inference", Options()).compile(
        frozen={place}, quantization=request
    )


def layer_errors(trial: Trial, layers: Sequence[Layer]) -> list[LayerError]:
    """A layer's own error counts by how far the outputs move with its result.

    Gradients of the outputs along random directions give that, for all layers at once.
    """
    with (
        warnings.catch_warnings(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.compiler.set_stance("force_eager"),
        trial.restoring(),
    ):
        warnings.simplefilter("ignore")
        args, kwargs = copy_of(trial.arguments)
        with _Probe(layers) as probe:
            outputs = differentiable(trial.model(*args, **kwargs))
        sums = dict.fromkeys((layer for layer, _, _ in probe.uses), 0.0)
        for _ in range(_BACKWARD_PASSES if outputs and sums else 0):
            directions = [
                torch.randn_like(y) / y.detach().nan_to_num(0, 0, 0).norm() for y in outputs
            ]
            zeros = [zero for _, zero, _ in probe.uses]
            slopes = torch.autograd.grad(
                outputs, zeros, directions, retain_graph=True, materialize_grads=True
            )
            for (layer, _, error), slope in zip(probe.uses, slopes, strict=True):
                sums[layer] += (slope.double() * error).nan_to_num(0, 0, 0).square().sum().item()
    total = sum(sums.values())
    found = [LayerError(x.name, x.format or "", part / total) for x, part in sums.items() if part]
    return sorted(found, key=lambda layer: -layer.share)

"""A captured graph and its derivatives of any order, each as one pure function."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ortbridge import torch_internals
from ortbridge.backend import progress
from ortbridge.backend.graph_compiler import GraphCompiler
from ortbridge.backend.higher_gradients.recipes import AS_IN_EAGER, Recipe
from ortbridge.capture import complex_numbers
from ortbridge.capture.decompositions import decompositions
from ortbridge.compiler import FallbackWarning
from ortbridge.ops import seeds
from ortbridge.ops.overrides import overrides_installed
from ortbridge.options import Options
from ortbridge.runtime import providers
from ortbridge.torch_internals import BoxedCall, autograd_nodes, interpreting, retracing

# Each is compiled for fixed sizes.
_MOST_PROGRAMS = 8
_DROPOUT = (torch.ops.aten.dropout.default, torch.ops.aten.dropout_.default)


@dataclasses.dataclass
class Captured:
    """Dynamo's graph, as a function whose results are the outputs of autograd's node."""

    recipe: Recipe
    options: Options
    # For each output of the node, the place of the graph's output, and whether that views it.
    roots: dict[int, tuple[int, bool]]
    has_warned: bool = False

    def evaluate(self, inputs: Sequence[Any]) -> tuple[dict[int, Any], list[Any]]:
        """Also gives all of the graph's own outputs."""
        recipe = self.recipe
        assert isinstance(recipe.module, torch.fx.GraphModule)
        # PyTorch's fused attention has no second derivative.
        with (
            sdpa_kernel(SDPBackend.MATH),
            torch.autocast(recipe.device.type, recipe.autocast, recipe.autocast is not None),
            torch.enable_grad(),
        ):
            inputs = [x.clone() if p in recipe.written else x for p, x in enumerate(inputs)]
            outputs = interpreting.interpreted(recipe.module, inputs, AS_IN_EAGER)
        roots = {number: inputs[place] for number, place in enumerate(recipe.given_back)}
        roots |= {
            number: autograd_nodes.base_of(outputs[place]) if is_view else outputs[place]
            for number, (place, is_view) in self.roots.items()
        }
        return roots, list(outputs)

    def leave_to_pytorch(self, reason: str) -> None:
        facts = f"ortbridge: a backward pass with create_graph=True is not compiled, as {reason}."
        if self.recipe.draws_numbers:
            raise NotImplementedError(
                f"{facts} PyTorch cannot draw the forward pass's random numbers again, so run that "
                "pass eagerly: with ORTModule, through `.module`."
            )
        if self.options.strict:
            raise NotImplementedError(f"{facts}\nDrop strict=True to let PyTorch run it.")
        if not self.has_warned:
            self.has_warned = True
            warnings.warn(f"{facts} PyTorch runs it.", FallbackWarning, stacklevel=1)


class Derivative:
    """Takes the inputs of `parent`, and then a gradient for each of its results in `given`.

    It gives the gradients of the inputs in `wanted`, and starts from nothing but those arguments.
    """

    def __init__(
        self, parent: "Captured | Derivative", given: tuple[int, ...], wanted: tuple[int, ...]
    ) -> None:
        self.captured: Captured = parent if isinstance(parent, Captured) else parent.captured
        self._parent, self._given, self._wanted = parent, given, wanted
        self._programs: dict[Any, BoxedCall | None] = {}
        self.derivative = derivatives_of(self)

    def evaluate(self, inputs: Sequence[Any]) -> tuple[dict[int, Any], list[Any]]:
        first = len(inputs) - len(self._given)
        results, outputs = self._parent.evaluate(inputs[:first])
        pairs = [
            (results[place], gradient)
            for place, gradient in zip(self._given, inputs[first:], strict=True)
            if results[place] is not None and results[place].requires_grad
        ]
        if not pairs:
            return dict.fromkeys(range(len(self._wanted))), outputs
        roots, weights = zip(*pairs, strict=True)
        leaves = [inputs[place] for place in self._wanted]
        found = torch.autograd.grad(roots, leaves, weights, create_graph=True, allow_unused=True)
        return dict(enumerate(found)), outputs

    def __call__(self, inputs: Sequence[Any], random_state: Tensor | None) -> list[Any]:
        key = tuple(
            (x.dtype, x.shape, x.stride(), x.requires_grad) if isinstance(x, Tensor) else x
            for x in inputs
        )
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        run = functools.partial(self._run, inputs)
        if key not in self._programs:
            if len(self._programs) >= _MOST_PROGRAMS and not self.captured.recipe.draws_numbers:
                self.captured.leave_to_pytorch(f"it has met more than {_MOST_PROGRAMS} sizes")
                return run(*tensors)
            self._programs[key] = self._compiled(run, tensors)
        if (program := self._programs[key]) is None:
            return run(*tensors)
        with seeds.drawing_again(self.captured.recipe.device, random_state):
            return program([x.detach() for x in tensors])[: len(self._wanted)]

    def _run(self, like: Sequence[Any], *tensors: Tensor) -> list[Any]:
        rest = iter(tensors)
        inputs = [
            next(rest).detach().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x
            for x in like
        ]
        with torch.enable_grad():
            results, outputs = self.evaluate(inputs)
        # Each random operator gets the seed that it had, if the same ones are kept as were then.
        kept = [x for x in outputs if isinstance(x, Tensor) and self.captured.recipe.draws_numbers]
        return [x if x is None else x.detach() for x in (*results.values(), *kept)]

    def _compiled(self, run: Callable[..., Any], tensors: list[Tensor]) -> BoxedCall | None:
        options, device = self.captured.options, self.captured.recipe.device
        target = providers.target_on(device, providers.choose(options.providers, device))
        table = decompositions(options, target)

        def is_overridden(op: Any) -> bool:
            return op in _DROPOUT and not options.leaves_to_torch(op)

        with progress.compiling("a higher derivative"), torch_internals.tracing_lock():
            try:
                with overrides_installed(is_overridden):
                    module = retracing.traced_with_autograd(run, tensors, table)
            except RuntimeError as error:
                first_line = str(error).strip().partition("\n")[0].rstrip(".")
                self.captured.leave_to_pytorch(f"it cannot be traced: {first_line}")
                return None
            if complex_numbers.splits_for(target):
                complex_numbers.split(module, table)
            return GraphCompiler(module, "backward", options).compile()


def derivatives_of(parent: Captured | Derivative) -> Callable[..., Derivative]:
    return functools.cache(lambda given, wanted: Derivative(parent, given, wanted))

"""Backward passes with `create_graph=True`, which AOTAutograd's node cannot differentiate.

Each forward call leaves its arguments on that node. Such a pass computes the gradients from those
alone, as one function, and the derivative of that function is another of its kind.
"""

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ortbridge.backend import unusual_tensors
from ortbridge.backend.higher_gradients.formulas import Captured, Derivative, derivatives_of
from ortbridge.backend.higher_gradients.recipes import Recipe
from ortbridge.ops import seeds
from ortbridge.options import Options
from ortbridge.torch_internals import autograd_nodes, gradients


class _Call:
    """The arguments of a forward call, as they were before it."""

    def __init__(self, recipe: Recipe, arguments: Sequence[Any]) -> None:
        inputs = self._inputs = list(arguments)
        # A write gives an input another history.
        self.written_edges = {
            autograd_nodes.edge_of(inputs[place]): place
            for place in recipe.written
            if inputs[place].requires_grad
        }
        copies = autograd_nodes.clones_of([inputs[place] for place in recipe.written])
        for place, copy in zip(recipe.written, copies, strict=True):
            inputs[place] = copy
        self._packed: list[int] = []
        self._weak: list[weakref.ref[Tensor]] = []
        if hook := autograd_nodes.packing_hook():
            # Whoever packs saved tensors away does not want the inputs held. A checkpoint computes
            # them again, and any other hook would pay for each.
            self._packed = [place for place, x in enumerate(inputs) if type(x) is Tensor]
            tensors = [inputs[place] for place in self._packed]
            if getattr(hook, "__module__", None) == "torch.utils.checkpoint":
                self._unpack = autograd_nodes.saved_through_hooks(tensors)
            else:
                weak = self._weak = list(map(weakref.ref, tensors))
                self._unpack = lambda: [x for ref in weak if (x := ref()) is not None]
            for place in self._packed:
                inputs[place] = None
        self._held = [x for x in inputs if isinstance(x, Tensor)]
        self._versions = self._current_versions()
        self.random_state = seeds.random_state(recipe.device) if recipe.draws_numbers else None

    def _current_versions(self) -> list[int]:
        return autograd_nodes.versions_of(
            [*self._held, *self._unpack()] if self._weak else self._held
        )

    def is_stale(self) -> bool:
        return self._versions != self._current_versions()

    def inputs(self) -> list[Any]:
        unpacked = dict(zip(self._packed, self._unpack(), strict=True)) if self._packed else {}
        return [unpacked.get(place, x) for place, x in enumerate(self._inputs)]


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, formula: Derivative, random_state: Tensor | None, *inputs: Any) -> Any:
        ctx.formula, ctx.random_state = formula, random_state
        ctx.numbers = [None if isinstance(x, Tensor) else x for x in inputs]
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs))
        ctx.set_materialize_grads(False)
        return tuple(formula(inputs, random_state))

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *grads: Any) -> Any:
        inputs = [
            n if x is None else x for x, n in zip(ctx.saved_tensors, ctx.numbers, strict=True)
        ]
        places = [place for place, on in enumerate(ctx.needs_input_grad[2:]) if on]
        wanted = [p for p in places if autograd_nodes.is_wanted(autograd_nodes.edge_of(inputs[p]))]
        found = _differentiated(ctx.formula.derivative, inputs, grads, wanted, ctx.random_state)
        return None, None, *map(found.get, range(len(inputs)))


def _differentiated(
    derivative: Callable[..., Derivative],
    inputs: list[Any],
    grads: Sequence[Any],
    wanted: list[int],
    random_state: Tensor | None,
) -> dict[int, Any]:
    given = {place: grad for place, grad in enumerate(grads) if grad is not None}
    if not given or not wanted:
        return {}
    for grad in given.values():
        unusual_tensors.refuse_batches(grad)
    formula = derivative(tuple(given), tuple(wanted))
    plain = map(unusual_tensors.with_memory, given.values())
    found = _Gradients.apply(formula, random_state, *inputs, *plain)
    return dict(zip(wanted, found, strict=True))


class _Differentiable:
    """One compiled graph's call."""

    def __init__(
        self,
        call: Callable[..., Any],
        recipe: Recipe,
        node_of: gradients.NodeFinder,
        options: Options,
    ) -> None:
        self._call, self._recipe, self._node_of, self._options = call, recipe, node_of, options
        self._roots: dict[int, tuple[int, bool]] | None = None
        self._derivative: Callable[..., Derivative] | None = None
        self._has_warned = False

    def __call__(self, *arguments: Any) -> Any:
        recipe = self._recipe
        # The generator's state cannot be read while the caller records a CUDA graph.
        is_recorded = recipe.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        note = None if recipe.obstacle or is_recorded else _Call(recipe, arguments)
        outputs = self._call(*arguments)
        if isinstance(node := self._node_of(outputs), torch.autograd.function.FunctionCtx):
            if self._roots is None:
                self._roots = autograd_nodes.roots_of(node, outputs)
                autograd_nodes.intercept_backward(node, self._backward)
            autograd_nodes.leave_note(node, note)
        return outputs

    def _obstacle(self, call: _Call | None, grads: Sequence[Any]) -> str:
        if self._recipe.obstacle:
            return self._recipe.obstacle
        if call is None:
            return "has been freed, or was recorded as a CUDA graph"
        if call.is_stale():
            return "has an input that was written to after the call, or freed under a hook"
        known = {*range(len(self._recipe.given_back)), *(self._roots or ())}
        if any(grad is not None and number not in known for number, grad in enumerate(grads)):
            return "gets a gradient for a tensor that it does not return"
        return ""

    @torch.compiler.disable
    def _backward(self, node: Any, call: _Call | None, grads: Sequence[Any]) -> Any:
        """None leaves the pass to AOTAutograd, whose gradients raise if differentiated."""
        if (obstacle := self._obstacle(call, grads)) or call is None:
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"ortbridge: this graph has no double backward, as it {obstacle}. Run that "
                    "pass eagerly: with ORTModule, through `.module`.",
                    stacklevel=1,
                )
            return None
        inputs = call.inputs()
        places = call.written_edges | {
            autograd_nodes.edge_of(x): place
            for place, x in enumerate(inputs)
            if isinstance(x, Tensor) and x.requires_grad
        }
        edges = autograd_nodes.edges_of(node)
        if not places.keys() >= set(edges) - {None}:
            return None
        wanted = [places[edge] for edge in edges if edge and autograd_nodes.is_wanted(edge)]
        found = _differentiated(self._first(), inputs, grads, wanted, call.random_state)
        return tuple(edge and found.get(places[edge]) for edge in edges)

    def _first(self) -> Callable[..., Derivative]:
        if self._derivative is None:
            captured = Captured(self._recipe.opened(), self._options, self._roots or {})
            self._derivative = derivatives_of(captured)
        return self._derivative


def differentiable(
    call: Callable[..., Any], recipe: Recipe | None, node_of: gradients.NodeFinder, options: Options
) -> Callable[..., Any]:
    return _Differentiable(call, recipe, node_of, options).__call__ if recipe else call

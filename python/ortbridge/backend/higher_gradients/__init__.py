"""Backward passes with `create_graph=True`, which AOTAutograd's node cannot differentiate.

Each forward call leaves its arguments on that node. Such a pass computes the gradients from those
alone, as one function, and the derivative of that function is another of its kind.
"""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ortbridge import torch_internals
from ortbridge.backend import unusual_tensors
from ortbridge.backend.higher_gradients.formulas import Captured, Derivative, derivatives_of
from ortbridge.ops import seeds
from ortbridge.ops.linear_loss import LINEAR_LOSS
from ortbridge.options import Options
from ortbridge.torch_internals import autograd_nodes, gradients, graph_pickles, retracing


@dataclasses.dataclass
class Recipe:
    """What is known of a graph when it is compiled. The cache keeps this."""

    # Dynamo's graph, without its examples.
    module: bytes | torch.fx.GraphModule | None
    written: list[int]
    draws_numbers: bool
    autocast: torch.dtype | None
    # Why it has no higher derivative.
    obstacle: str

    @classmethod
    def of(cls, captured: torch.fx.GraphModule, forward: torch.fx.Graph) -> "Recipe":
        """While AOTAutograd compiles `forward`."""
        inputs = captured.graph.find_nodes(op="placeholder")
        written = autograd_nodes.written_inputs(forward)
        obstacle = _opaque_call(captured)
        if written is None or any(inputs[i].meta["example_value"].requires_grad for i in written):
            obstacle = "writes to an input that needs a gradient or shares memory"
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        draws = any(
            node.target is seeds.SEED
            or torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            for node in forward.nodes
        )
        module = None if obstacle else graph_pickles.bare_copy(captured)
        return cls(module, written or [], draws, autocast, obstacle)

    def pickled(self) -> "Recipe":
        if not isinstance(self.module, torch.fx.GraphModule):
            return self
        return dataclasses.replace(self, module=graph_pickles.dumps(self.module))


def _opaque_call(module: torch.fx.GraphModule) -> str:
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            if not torch_internals.is_operator(node.target) and not hasattr(
                node.target, "overloads"
            ):
                continue
            is_ours = str(node.target).startswith("ortbridge.") and node.target is not LINEAR_LOSS
            if is_ours or retracing.is_opaque(node.target):
                return f"calls {node.target}"
    return ""


@dataclasses.dataclass
class _Call:
    inputs: list[Any]
    # Those that are still the caller's own, and their versions.
    tensors: list[Tensor]
    versions: list[int]
    random_state: Tensor | None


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
        recipe, note = self._recipe, None
        # Whoever packs saved tensors away does not want the inputs held.
        if not recipe.obstacle and not autograd_nodes.packs_saved_tensors():
            inputs = list(arguments)
            for place in recipe.written:
                inputs[place] = inputs[place].clone()
            tensors = [x for x in inputs if isinstance(x, Tensor)]
            state = torch.get_rng_state() if recipe.draws_numbers else None
            note = _Call(inputs, tensors, autograd_nodes.versions_of(tensors), state)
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
            return "ran under a checkpoint or other hooks for saved tensors, or has been freed"
        if call.versions != autograd_nodes.versions_of(call.tensors):
            return "has an input that was written to after the call"
        if any(g is not None and n not in (self._roots or ()) for n, g in enumerate(grads)):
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
        places = {
            autograd_nodes.edge_of(x): place
            for place, x in enumerate(call.inputs)
            if isinstance(x, Tensor) and x.requires_grad
        }
        edges = autograd_nodes.edges_of(node)
        if not places.keys() >= set(edges) - {None}:
            return None
        wanted = [places[edge] for edge in edges if edge and autograd_nodes.is_wanted(edge)]
        found = _differentiated(self._first(), call.inputs, grads, wanted, call.random_state)
        return tuple(edge and found.get(places[edge]) for edge in edges)

    def _first(self) -> Callable[..., Derivative]:
        if self._derivative is None:
            recipe, module = self._recipe, self._recipe.module
            graph: Any = graph_pickles.loads(module) if isinstance(module, bytes) else module
            settings = recipe.written, recipe.draws_numbers, recipe.autocast, self._roots or {}
            self._derivative = derivatives_of(Captured(graph, self._options, *settings))
        return self._derivative


def differentiable(
    call: Callable[..., Any], recipe: Recipe | None, node_of: gradients.NodeFinder, options: Options
) -> Callable[..., Any]:
    return _Differentiable(call, recipe, node_of, options).__call__ if recipe else call

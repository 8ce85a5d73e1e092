"""Runs Dynamo's graph with Python in the place of its higher-order operators.

Their own gradients cannot be differentiated. Here autograd sees each step, as it does in eager.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.fx import GraphModule, Node

Run = Callable[..., Any]


def _cond(run: Run, condition: Any, yes: Any, no: Any, operands: Sequence[Any]) -> Any:
    return run(yes if condition else no, *operands)


def _while_loop(run: Run, goes_on: Any, body: Any, state: Any, captured: Sequence[Any]) -> Any:
    while run(goes_on, *state, *captured):
        state = run(body, *state, *captured)
    return state


def _scan(run: Run, step: Any, state: Any, sequences: Any, captured: Sequence[Any]) -> Any:
    collected = []
    for items in zip(*(x.unbind() for x in sequences), strict=True):
        results = run(step, *state, *items, *captured)
        state = results[: len(state)]
        collected.append(results[len(state) :])
    return *state, *map(torch.stack, zip(*collected, strict=True))


def _function(run: Run, forward: Any, backward: GraphModule, *operands: Any, **named: Any) -> Any:
    """Dynamo has traced a Function's backward between two switches of the grad mode."""
    switches = backward.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)

    class Traced(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *given: Any) -> Any:
            with torch.no_grad():
                outputs, saved = run(forward, *given)
            ctx.numbers = [None if isinstance(x, Tensor) else x for x in saved]
            ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in saved))
            ctx.mark_dirty(*(outputs[i] for i in named.get("dirty_idx", ())))
            ctx.mark_non_differentiable(*(outputs[i] for i in named["non_differentiable_idx"]))
            return outputs

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            both = zip(ctx.saved_tensors, ctx.numbers, strict=True)
            saved = (number if x is None else x for x, number in both)
            return run(backward, *grads, *saved, skipped=switches[:1] + switches[-1:])

    return Traced.apply(*operands)


def _is_once_differentiable(backward: GraphModule) -> bool:
    home = inspect.getfile(once_differentiable)
    return any(home in (node.stack_trace or "") for node in backward.graph.nodes)


_IN_PYTHON: dict[str, Callable[..., Any]] = {
    "autograd_function_apply": _function,
    "cond": _cond,
    "map_impl": lambda run, step, sequences, captured: _scan(run, step, (), sequences, captured),
    "scan": _scan,
    "tag_activation_checkpoint": lambda run, function, *operands, **_: run(function, *operands),
    "while_loop": _while_loop,
}


def is_opaque(node: Node) -> bool:
    """Whether it calls a higher-order operator that has no form in Python."""
    if not isinstance(node.target, torch._ops.HigherOrderOperator):
        return False
    if node.target.name() == "autograd_function_apply":
        backward = getattr(node.graph.owning_module, node.all_input_nodes[1].target)  # type: ignore[arg-type]
        # PyTorch 2.10 hands a Function's graphs other arguments.
        return "args_tensor_mask" in node.kwargs or _is_once_differentiable(backward)
    return node.target.name() not in _IN_PYTHON


class _Interpreter(torch.fx.Interpreter):
    def __init__(
        self, module: GraphModule, others: Mapping[Any, Any], skipped: Sequence[Node] = ()
    ) -> None:
        super().__init__(module)
        self._others, self._skipped = others, skipped

    def _run_inner(self, inner: GraphModule, *operands: Any, skipped: Sequence[Node] = ()) -> Any:
        return _Interpreter(inner, self._others, skipped).run(*operands)

    def run_node(self, node: Node) -> Any:
        return None if node in self._skipped else super().run_node(node)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(target, torch._ops.HigherOrderOperator):
            return _IN_PYTHON[target.name()](self._run_inner, *args, **kwargs)
        return super().call_function(self._others.get(target, target), args, kwargs)


def interpreted(
    module: GraphModule, inputs: Sequence[Any], others: Mapping[Any, Any] | None = None
) -> Any:
    """`others` has the function to call in the place of an operator."""
    return _Interpreter(module, others or {}).run(*inputs)

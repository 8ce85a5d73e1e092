"""Finds a large output layer in Dynamo's graph whose logits nothing but a cross-entropy reads."""

import inspect
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from ortbridge import torch_internals
from ortbridge.ops.linear_loss import LINEAR_LOSS

# Below these, the logits are no larger than what the kernel holds anyway.
_FEWEST_CLASSES, _FEWEST_ROWS = 16_384, 513
_RESHAPES = ("view", "reshape", "flatten")
_KEEP_THE_ROWS = ("float", "contiguous", *_RESHAPES)
_LOSS = inspect.signature(F.cross_entropy)


def fuse(graph: Graph) -> bool:
    losses = graph.find_nodes(op="call_function", target=F.cross_entropy)
    return sum(_fuse(graph, loss) for loss in losses) > 0


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def _steps_from_layer(logits: Node) -> list[Node] | None:
    """The layer, then slices and then reshapes, which all leave each row whole."""
    steps = [logits]
    while True:
        step, example = steps[0], _example(steps[0])
        if len(step.users) != 1 or example.dtype != torch.float32 or example.ndim < 2:
            return None
        # As text, since a comparison of symbolic sizes would add a guard.
        if str(example.shape[-1]) != str(_example(logits).shape[-1]):
            return None
        if step.target is F.linear:
            return steps
        if step.target is operator.getitem:
            index: Any = step.args[1] if isinstance(step.args[1], tuple) else [step.args[1]]
            if not all(x is ... or isinstance(x, slice) for x in index):
                return None
        elif step.op != "call_method" or step.target not in _KEEP_THE_ROWS:
            return None
        source: Any = step.args[0]
        is_sliced = any(later.target is operator.getitem for later in steps[1:])
        if not isinstance(_example(source), torch.Tensor) or (
            is_sliced and step.target in _RESHAPES
        ):
            return None
        steps.insert(0, source)


def _is_worth_it(layer: Node, logits: Any) -> bool:
    operands = [_example(x) for x in layer.args if x is not None]
    rows, classes = (n if isinstance(n, int) else n.node.hint or 0 for n in logits.shape)
    return (
        not layer.kwargs
        and classes >= _FEWEST_CLASSES
        and rows >= _FEWEST_ROWS
        and all(x.dtype == torch.float32 and x.layout == torch.strided for x in operands)
        and [x.ndim for x in operands[1:]] in ([2], [2, 1])
        and not any(torch_internals.may_be_written(x, []) for x in operands[1:])
    )


def _fuse(graph: Graph, loss: Node) -> bool:
    bound = _LOSS.bind(*loss.args, **loss.kwargs)
    bound.apply_defaults()
    given = bound.arguments
    logits, target, ignored = given["input"], given["target"], given["ignore_index"]
    if (
        any(given[name] is not None for name in ("weight", "size_average", "reduce"))
        or given["label_smoothing"] != 0
        or given["reduction"] not in ("mean", "sum")
        or not isinstance(ignored, int)
        or (_example(logits).ndim, _example(target).dtype) != (2, torch.int64)
        or not (steps := _steps_from_layer(logits))
        or not _is_worth_it(steps[0], _example(logits))
        or _example(steps[0]).requires_grad != _example(loss).requires_grad
    ):
        return False
    layer = steps[0]
    x, weight, bias = (*layer.args, None)[:3]
    made: list[Node] = []

    def call(function: Any, *args: Any) -> Node:
        made.append(graph.call_function(function, args))
        return made[-1]

    with graph.inserting_before(layer):
        # It may be written before the loss. A clone costs nothing lowered.
        x = call(torch.clone, x)
    with graph.inserting_before(loss):
        for step in steps[1:]:
            if step.target is operator.getitem:
                index: Any = step.args[1]
                # A slice of the last axis takes all of it, which for x is another length.
                if isinstance(index, tuple) and index[-1] is not ...:
                    is_last = ... in index or len(index) == _example(step).ndim
                    index = (*index[:-1], slice(None)) if is_last else index
                x = call(operator.getitem, x, index)
        total = call(LINEAR_LOSS, call(torch.flatten, x, 0, -2), weight, bias, target, ignored)
        if given["reduction"] == "mean":
            count = call(torch.sum, call(torch.ne, target, ignored))
            # With no target that counts, eager's loss is NaN and its gradient is 0.
            mean = call(torch.div, total, call(torch.clamp_min, count, 1))
            total = call(torch.where, call(torch.gt, count, 0), mean, torch.nan)
    for node in made:
        node.meta = {k: v for k, v in loss.meta.items() if k != "example_value"}
    total.meta = loss.meta
    loss.replace_all_uses_with(total)
    for node in (loss, *reversed(steps)):
        graph.erase_node(node)
    return True

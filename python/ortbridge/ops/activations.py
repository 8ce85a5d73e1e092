"""Finds GELU written out by hand in Dynamo's graph, before autograd spreads it over a dozen steps.

Authors order the factors in many ways, so expressions are compared as polynomials.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

# The coefficient for each pair of powers: of x, and of the tanh or erf.
Polynomial = dict[tuple[int, int], float]

_SLOPE = math.sqrt(2 / math.pi)
_FORMS: dict[str, tuple[str, Polynomial]] = {
    "tanh": ("tanh", {(1, 0): _SLOPE, (3, 0): _SLOPE * 0.044715}),
    "erf": ("none", {(1, 0): math.sqrt(0.5)}),
}
_GELU: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_ARITHMETIC = ("add", "mul", "truediv", "div", "pow")
_DEEPEST = 6


def _name(node: Node) -> str:
    """The operation, if it is Python's or PyTorch's own and takes no option."""
    if node.kwargs or node.op not in ("call_method", "call_function"):
        return ""
    if isinstance(node.target, str):
        return node.target
    name = getattr(node.target, "__name__", "")
    return (
        name if any(getattr(home, name, None) is node.target for home in (operator, torch)) else ""
    )


def _product(first: Polynomial, second: Polynomial) -> Polynomial:
    result: Polynomial = defaultdict(float)
    for (i, j), a in first.items():
        for (k, m), b in second.items():
            result[i + k, j + m] += a * b
    return result


def _expand(
    value: Any, variables: dict[Node, Polynomial], seen: set[Node], depth: int = _DEEPEST
) -> Polynomial | None:
    if type(value) in (int, float):
        return {(0, 0): value}
    if not isinstance(value, Node):
        return None
    if value in variables:
        return variables[value]
    name = _name(value)
    if depth == 0 or name not in _ARITHMETIC or len(value.args) != 2:
        return None
    seen.add(value)
    first, second = (_expand(operand, variables, seen, depth - 1) for operand in value.args)
    if first is None or second is None:
        return None
    if name == "add":
        return {powers: first.get(powers, 0) + second.get(powers, 0) for powers in first | second}
    if name == "mul":
        return _product(first, second)
    number = second[0, 0] if second.keys() == {(0, 0)} else 0
    if name == "pow":
        square = _product(first, first)
        return {2.0: square, 3.0: _product(square, first)}.get(number)
    return _product(first, {(0, 0): 1 / number}) if number else None


def _is(found: Polynomial | None, wanted: Polynomial, dtype: torch.dtype) -> bool:
    tolerance = 1e-15 if dtype == torch.float64 else 1e-7
    return (
        found is not None
        and found.keys() == wanted.keys()
        and all(math.isclose(found[key], wanted[key], rel_tol=tolerance) for key in wanted)
    )


def _dtype(node: Node) -> torch.dtype | None:
    example = node.meta.get("example_value")
    is_real = isinstance(example, torch.Tensor) and example.is_floating_point()
    return example.dtype if example is not None and is_real else None


def _sources(node: Node) -> Iterator[Node]:
    """Down the first operands that are tensors, one of which is x."""
    for _ in range(_DEEPEST + 1):
        if not node.all_input_nodes:
            return
        node = node.all_input_nodes[0]
        yield node


def _results(node: Node) -> Iterator[Node]:
    for _ in range(_DEEPEST):
        if len(node.users) != 1:
            return
        (node,) = node.users
        yield node


def _are_adjacent(steps: set[Node], last: Node) -> bool:
    """Then nothing can overwrite x, or change autograd's mode, half way through."""
    for _ in steps:
        if last not in steps:
            return False
        last = last.prev
    return True


def _replace(curve: Node) -> bool:
    approximate, argument = _FORMS[_name(curve)]
    for x in _sources(curve):
        dtype = _dtype(x)
        inner = {curve}
        variables = {x: {(1, 0): 1.0}}
        if dtype is None or not _is(_expand(curve.args[0], variables, inner), argument, dtype):
            continue
        for result in _results(curve):
            steps = set(inner)
            found = _expand(result, variables | {curve: {(0, 1): 1.0}}, steps)
            if (
                _is(found, _GELU, dtype)
                and _dtype(result) == dtype
                and _are_adjacent(steps, result)
            ):
                # The steps by hand may save other tensors than x, which may be written later.
                with result.graph.inserting_before(result):
                    kept = result.graph.call_method("clone", (x,))
                result.op, result.target = "call_function", torch.nn.functional.gelu
                result.args, result.kwargs = (kept,), {"approximate": approximate}
                while kept.prev in steps and not kept.prev.users:
                    result.graph.erase_node(kept.prev)
                return True
    return False


def recognize_gelu(module: GraphModule) -> None:
    for graph_module in module.modules():
        if isinstance(graph_module, GraphModule):
            curves = [node for node in graph_module.graph.nodes if _name(node) in _FORMS]
            if sum(map(_replace, curves)):
                graph_module.recompile()

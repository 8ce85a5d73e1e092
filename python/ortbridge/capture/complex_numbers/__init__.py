"""Rewrites a graph so that each complex tensor is two real ones, which the compiler can fuse.

This comes after autograd. Where a caller or an operator with no rule needs a complex tensor, its
parts are put side by side, and PyTorch views them as one.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ortbridge import _core, torch_internals
from ortbridge.capture.complex_numbers import linalg, rules  # noqa: F401
from ortbridge.capture.complex_numbers.pairs import Pair
from ortbridge.capture.inlining import Inliner
from ortbridge.torch_internals import pytree

aten = torch.ops.aten


def splits_for(target: _core.Target) -> bool:
    return not target.has_cuda_kernels


def has_complex(values: Any) -> bool:
    return any(isinstance(x, Tensor) and x.is_complex() for x in pytree.tree_leaves(values))


def has_rule(op: Any) -> bool:
    return rules.rule_for(op) is not None


def split(
    module: GraphModule,
    decompositions: Mapping[Any, Any],
    is_left: Callable[[Node], bool] = lambda node: False,
    real_ports: bool = False,
) -> None:
    """With `real_ports`, a complex input or output becomes a real one with a last axis of 2."""
    for function in module.children():
        if isinstance(function, GraphModule):
            split(function, decompositions, is_left)
    if any(has_complex(node.meta.get("val")) for node in module.graph.nodes):
        module.graph = _Splitter(module, decompositions, is_left, real_ports).run()


def _traced(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, Node) else node


def _is_view(node: Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else node
    return isinstance(source, Node) and torch_internals.may_return_view(source.target)


class _Parts:
    """The nodes of a complex tensor. pytree takes this for one leaf."""

    def __init__(self, re: Node, im: Node) -> None:
        self.re, self.im = re, im


class _Splitter:
    def __init__(
        self,
        module: GraphModule,
        decompositions: Mapping[Any, Any],
        is_left: Callable[[Node], bool],
        real_ports: bool,
    ) -> None:
        self._module, self._is_left, self._real_ports = module, is_left, real_ports
        self._graph = Graph()
        self._inline = Inliner(self._graph, module, decompositions)
        # For each old node, what rules compute on: a node, parts, or a list of those.
        self._values: dict[Node, Any] = {}
        # And the tensor with the dtype, strides and aliasing that were traced.
        self._wholes: dict[Node, Node] = {}

    def run(self) -> Graph:
        old = self._module.graph
        for node in old.find_nodes(op="placeholder"):
            self._wholes[node] = copy = self._graph.node_copy(node)
            if self._real_ports and has_complex(z := _traced(node)):
                with z.fake_mode:
                    copy.meta["val"] = z.new_empty((*z.shape, 2), dtype=z.dtype.to_real())
        for node in old.nodes:
            if node.op == "output":
                self._graph.node_copy(node, self._port if self._real_ports else self._whole)
            elif node.op == "get_attr":
                self._add_constant(node)
            elif node.op != "placeholder" and not self._split(node):
                takes_complex = has_complex([_traced(x) for x in node.all_input_nodes])
                is_raw = takes_complex or "as_strided" in str(node.target)
                self._wholes[node] = self._graph.node_copy(
                    node, self._whole if is_raw else self._real
                )
        for node in reversed(self._graph.nodes):
            if node.op == "call_function" and not node.users and not node.is_impure():
                self._graph.erase_node(node)
        return self._graph

    def _add_constant(self, node: Node) -> None:
        held = operator.attrgetter(str(node.target))(self._module)
        self._wholes[node] = self._graph.node_copy(node)
        if has_complex(held):
            with torch_internals.real_tensors():
                parts = [part.resolve_neg().contiguous() for part in (held.real, held.imag)]
            self._values[node] = _Parts(*map(self._inline.constant, parts))

    def _value(self, node: Node) -> Any:
        if node not in self._values:
            whole = self._wholes[node]
            if isinstance(_traced(node), Tensor) and _traced(node).is_complex():
                if not (self._real_ports and node.op == "placeholder"):
                    # A gradient may come as a lazy conjugate, whatever was traced.
                    for op in (aten.resolve_conj, aten.resolve_neg, aten.view_as_real):
                        whole = self._inline.call(node, op.default, whole)
                parts = (self._inline.call(node, aten.select.int, whole, -1, i) for i in (0, 1))
                self._values[node] = _Parts(*parts)
            else:
                self._values[node] = whole
        return self._values[node]

    def _real(self, node: Node) -> Node:
        value = self._value(node) if not has_complex(_traced(node)) else None
        return value if isinstance(value, Node) else self._whole(node)

    def _port(self, node: Node) -> Node:
        value = self._value(node)
        return self._side_by_side(node, value) if isinstance(value, _Parts) else value

    def _side_by_side(self, node: Node, parts: _Parts) -> Node:
        return self._inline.trace(node, lambda *both: torch.stack(both, -1), [parts.re, parts.im])

    def _whole(self, node: Node) -> Node:
        if node not in self._wholes:
            if _is_view(node) or not isinstance(_traced(node), Tensor):
                self._wholes[node] = self._graph.node_copy(node, self._whole)
            else:
                both = self._side_by_side(node, self._values[node])
                with _traced(node).fake_mode:
                    layout = torch.view_as_real(_traced(node).resolve_conj())
                laid_out = self._inline.copy_like(node, both, layout)
                whole = self._inline.call(node, aten.view_as_complex.default, laid_out)
                # Autograd would refuse a write to an output that is a view.
                self._wholes[node] = self._inline.call(node, aten.detach.default, whole)
        return self._wholes[node]

    def _split(self, node: Node) -> bool:
        """False for a node that stays as it is."""
        source: Any = node.args[0] if node.args else None
        if node.target is operator.getitem:
            if isinstance(self._values.get(source), list):
                self._values[node] = value = self._values[source][node.args[1]]
                if isinstance(value, Node) and not _is_view(node):
                    self._wholes[node] = self._inline.copy_like(node, value, _traced(node))
            return node in self._values
        if not torch_internals.is_aten_like(node.target):
            return False
        if torch_internals.is_symbolic(node):
            if node.target in (aten.sym_size.int, aten.sym_numel.default):
                first = self._value(source)
                self._wholes[node] = self._graph.node_copy(
                    node, lambda _: getattr(first, "re", first)
                )
            return node in self._wholes
        operands = [_traced(x) for x in (node, *node.all_input_nodes)]
        if has_complex(operands):
            tensors = [x for x in pytree.tree_leaves(operands) if isinstance(x, Tensor)]
            is_plain = all(
                x.dtype != torch.complex32
                and x.layout == torch.strided
                and x.device == tensors[0].device
                for x in tensors
            )
            if not is_plain or self._is_left(node):
                return False
            if node.meta.get("unbacked_bindings"):
                return self._add_selection(node, source)
            rule = rules.rule_for(node.target)
            return rule is not None and self._apply(node, rule)
        if not _is_view(node) or source in self._wholes or "as_strided" in str(node.target):
            return False
        return self._add_real_view(node, source)

    def _add_selection(self, node: Node, source: Node) -> bool:
        """The result's size depends on the data, so there must stay one node that gives it."""
        if node.target not in (aten.nonzero.default, aten.index.Tensor, aten.masked_select.default):
            return False
        parts, result = self._value(source), _traced(node)
        if node.target is aten.nonzero.default:
            flags = self._inline.trace(node, lambda *z: Pair(*z).is_nonzero(), [parts.re, parts.im])
            self._wholes[node] = self._graph.node_copy(node, lambda _: flags)
            return True
        both = self._side_by_side(node, parts)
        chosen: Any = torch.fx.map_arg(node.args[1], self._real)
        if node.target is aten.masked_select.default:
            both, *chosen = self._inline.trace(node, _with_its_mask, [both, chosen])
        picked = self._graph.call_function(aten.index.Tensor, (both, chosen))
        with result.fake_mode:
            example = result.new_empty((*result.shape, 2), dtype=result.dtype.to_real())
        picked.meta = node.meta | {"val": example}
        self._values[node] = _Parts(
            *(self._inline.call(node, aten.select.int, picked, -1, i) for i in (0, 1))
        )
        return True

    def _add_real_view(self, node: Node, source: Node) -> bool:
        """Of memory that was traced as complex."""
        if node.target is aten.select.int and source.target is aten.view_as_real.default:
            parts, (axis, index) = self._value(source.all_input_nodes[0]), node.args[1:]
            if axis in (-1, _traced(node).ndim) and isinstance(index, int):
                self._values[node] = (parts.re, parts.im)[index]
                return True
        if node.target is aten._neg_view.default:
            return self._apply(node, lambda call: -call["self"])
        return self._apply(node, lambda call: call.again())

    def _apply(self, node: Node, rule: rules.Rule) -> bool:
        op: Any = node.target
        sources = node.all_input_nodes
        values = [self._value(x) for x in sources]
        flat = [n for x in values for n in ((x.re, x.im) if isinstance(x, _Parts) else (x,))]
        expected = _traced(node)

        def run(*given: Any) -> Any:
            rest = iter(given)
            known: dict[Node, Any] = {
                source: Pair(next(rest), next(rest)) if isinstance(x, _Parts) else next(rest)
                for source, x in zip(sources, values, strict=True)
            }
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), known.__getitem__)
            named: dict[str, Any] = {
                name: args[place] if place < len(args) else kwargs.get(name, default)
                for place, (name, default) in enumerate(torch_internals.parameters_of(op))
            }
            found = rule(rules.Call(op, named, expected))
            if found is NotImplemented:
                return None
            # The operands may have been broadcast, or have given the shape alone.
            shape = None
            if op is aten.copy.default:
                shape = getattr(named["self"], "re", named["self"]).shape
            if isinstance(found, list | tuple):
                return [_conformed(x, like, None) for x, like in zip(found, expected, strict=True)]
            return _conformed(found, expected, shape)

        found = self._inline.trace(node, run, flat)
        if found is None:
            return False

        def gathered(x: Any) -> Any:
            return _Parts(x["re"], x["im"]) if isinstance(x, dict) else x

        value = [gathered(x) for x in found] if isinstance(found, list | tuple) else gathered(found)
        if isinstance(value, Node) and not _is_view(node):
            value = self._wholes[node] = self._inline.copy_like(node, value, expected)
        self._values[node] = value
        return True


def _with_its_mask(both: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    both, masks = torch.broadcast_tensors(both, mask[..., None])
    return both.reshape(-1, 2), masks[..., 0].reshape(-1)


def _conformed(x: Pair | Tensor, like: Tensor, shape: Any) -> Any:
    def part(found: Tensor) -> Tensor:
        return found.to(like.dtype.to_real()).expand(found.shape if shape is None else shape)

    if isinstance(x, Tensor):
        return part(x)
    re, im = torch.broadcast_tensors(x.re, x.im)
    return {"re": part(re), "im": part(im)}

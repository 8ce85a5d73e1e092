"""Copies an FX graph of ATen operators into the compiler's form, once."""

import ctypes
import functools
import operator
import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from ortbridge import _core, torch_internals
from ortbridge.capture.control_flow import ControlFlow
from ortbridge.capture.graph_writer import GraphWriter
from ortbridge.capture.handles import handles_in
from ortbridge.capture.reinterpreting import VIEW_AS_DTYPE, is_seen_to_alias
from ortbridge.capture.sizes import Sizes
from ortbridge.capture.transfers import is_host_work
from ortbridge.ops.seeds import SEED
from ortbridge.user_code import is_users

_LOWERED = frozenset(_core.lowered_operators())
_ITEM = torch.ops.aten._local_scalar_dense.default
_COPY_INTO = torch.ops.aten.copy_.default
_SPARSE = torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors.default
_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)')


def has_lowering(op: object) -> bool:
    """Whether the operator has a lowering for at least some arguments."""
    name = str(op)
    return name in _LOWERED or name.rpartition(".")[0] in _LOWERED


def name_of(node: torch.fx.Node) -> str:
    """The operator as a user would name it, such as "aten.topk"."""
    if torch_internals.is_aten_like(node.target):
        return str(node.target).rpartition(".")[0]
    name = getattr(node.target, "__name__", str(node.target))
    # A wrapper such as `with_effects` says less than the operator that it wraps.
    return next(
        (str(a).rpartition(".")[0] for a in node.args if torch_internals.is_aten_like(a)), name
    )


def location_of(node: torch.fx.Node) -> str:
    """The innermost line outside PyTorch that the node came from, or "" if none is known."""
    return _innermost_line(node.meta.get("stack_trace") or "")


@functools.lru_cache(maxsize=4096)
def _innermost_line(stack: str) -> str:
    frames = _FRAME.findall(stack)
    frames = [frame for frame in frames if is_users(frame[0])] or frames
    if not frames:
        return ""
    path, line, function = frames[-1]
    return f"{os.path.basename(path)}:{line}, in {function}"


class FxImport(GraphWriter):
    """One FX graph in the compiler's form, and the way back to FX.

    `frozen` holds the places of inputs. `refuse` gives a reason to leave a node to PyTorch, or "".
    With `calls_torch`, the graph is for a GPU, where a node may call PyTorch's own kernel.
    """

    def __init__(
        self,
        module: torch.fx.GraphModule,
        *,
        device: torch.device,
        frozen: Collection[int] = (),
        input_strides: Mapping[str, list[_core.Size]] | None = None,
        refuse: Callable[[torch.fx.Node], str] = lambda node: "",
        sizes: Sizes | None = None,
        calls_torch: bool = False,
    ) -> None:
        super().__init__(device, sizes)
        self.module = module
        # The FX node of each of the compiler's nodes.
        self.nodes: list[torch.fx.Node] = []
        # The compiler's value for each FX node that is one value.
        self.values: dict[torch.fx.Node, int] = {}
        # For each value, its FX node, and its index if that node gives several.
        self.origins: dict[int, tuple[torch.fx.Node, int | None]] = {}
        # The inputs whose `input_strides` were taken.
        self.restrided: set[str] = set()
        self._results: dict[torch.fx.Node, list[int]] = {}
        self._refuse = refuse
        self._calls_torch = calls_torch
        self._handles = handles_in(module.graph) if calls_torch else set()

        inputs = module.graph.find_nodes(op="placeholder")
        returned = module.graph.output_node().args[0]
        # A loop's condition is returned bare.
        self.outputs: list[Any] = (
            list(returned) if isinstance(returned, list | tuple) else [returned]
        )
        strides = self._usable_strides(inputs, input_strides or {})
        self.graph.inputs = [
            self._add_input(node, place in frozen, strides.get(node.name))
            for place, node in enumerate(inputs)
        ]
        for node in module.graph.nodes:
            if node.op in ("call_function", "call_method", "call_module"):
                self._add_call(node)
            elif node.op == "get_attr":
                self._add_attribute(node)
        self.graph.outputs = [self._output(output) for output in self.outputs]

    def _usable_strides(
        self, inputs: list[torch.fx.Node], strides: Mapping[str, list[_core.Size]]
    ) -> dict[str, list[_core.Size]]:
        if not strides:
            return {}
        known = set()
        for node in inputs:
            traced = node.meta.get("val")
            numbers = traced.shape if isinstance(traced, torch.Tensor) else [traced]
            known |= {str(number) for number in numbers if isinstance(number, torch.SymInt)}
        # An output that views an input takes its strides from the trace.
        returned = {base_of(node).name for node in self.outputs if isinstance(node, torch.fx.Node)}
        usable = {
            name: given
            for name, given in strides.items()
            if name not in returned and all(known.issuperset(size.symbols()) for size in given)
        }
        self.restrided = set(usable)
        return usable

    def _add_input(self, node: torch.fx.Node, frozen: bool, strides: list[Any] | None) -> int:
        traced = node.meta.get("val")
        if isinstance(traced, float | torch.SymFloat):
            number = self.graph.add_other("a float")
            self._add_node(node, _core.NodeKind.python, uses=[number])
            return number
        value = self.values[node] = self._add_traced(node, None, frozen, strides)
        self.origins[value] = (node, None)
        return value

    def _add_traced(self, node: torch.fx.Node, index: int | None, *more: Any) -> int:
        traced = node.meta.get("val") if index is None else node.meta["val"][index]
        name = node.name if index is None else f"{node.name}_{index}"
        if (node, index) in self._handles and isinstance(traced, torch.Tensor):
            return self.graph.add_handle(name)
        return self.add_value(traced, name, *more)

    def _output(self, output: object) -> int:
        if output is None:
            return -1
        if isinstance(output, torch.fx.Node) and output in self.values:
            return self.values[output]
        if isinstance(output, int) and not isinstance(output, bool):
            number = self.graph.add_integer(output)
            self.graph.add_node(_core.NodeKind.size, "", {}, [], [number], "", "", False)
        else:
            # Only Python can return this, so the graph cannot be one program.
            number = -1
            self.graph.add_node(_core.NodeKind.python, "", {}, [], [], "", "", False)
        self.nodes.append(next(iter(self.module.graph.nodes)))
        return number

    def _attribute(self, node: torch.fx.Node) -> Any:
        return operator.attrgetter(str(node.target))(self.module)

    def _add_attribute(self, node: torch.fx.Node) -> None:
        held = self._attribute(node)
        if isinstance(held, torch.fx.GraphModule) and all(map(self._is_branching, node.users)):
            return
        if not isinstance(held, torch.Tensor) or self._obstacle(held):
            self._add_node(node, _core.NodeKind.python)
            return
        with torch_internals.real_tensors():
            dense = held.detach().cpu().resolve_neg().contiguous()
            data = ctypes.string_at(dense.data_ptr(), dense.nbytes)
        node.meta.setdefault("val", held)
        self._add_node(node, _core.NodeKind.operation, "ortbridge.constant", {"bytes": data})

    def _add_call(self, node: torch.fx.Node) -> None:
        op, traced = node.target, node.meta.get("val")
        source = node.args[0] if node.args else None
        if op is operator.getitem and source in self._results:
            value = self._results[source][node.args[1]]  # type: ignore[index]
            if value >= 0:
                self.values[node] = value
            return
        is_integer = isinstance(traced, int | torch.SymInt | torch.SymBool)
        if is_integer and op is not _ITEM and torch_internals.is_symbolic(node):
            self._add_node(node, _core.NodeKind.size)
        elif self.device.type != "cpu" and is_host_work(node):
            self._add_node(node, _core.NodeKind.python)
        elif self._is_branching(node):
            self._add_control_flow(node)
        elif op is _SPARSE or _is_complex_view(node):
            self._add_other_view(node, "has no lowering for a view that has to share memory")
        elif op is VIEW_AS_DTYPE and not _is_view(node):
            self._add_view_as_dtype(node)
        elif not torch_internals.is_operator(op) or (op is _ITEM and not is_integer):
            is_plain = op in (_ITEM, operator.getitem) or not isinstance(traced, torch.Tensor)
            kind = _core.NodeKind.python if is_plain else _core.NodeKind.operation
            self._add_node(node, kind, name_of(node), refusal="has no lowering")
        elif not torch_internals.is_aten_like(op):
            self._add_node(node, _core.NodeKind.operation, name_of(node), refusal="has no lowering")
        else:
            self._add_operator(node)

    def _add_operator(self, node: torch.fx.Node) -> None:
        op = node.target
        arguments, refusal = self.arguments_of(op, node.args, node.kwargs, self._operand)
        if op is _COPY_INTO and getattr(node.args[0], "op", "") != "placeholder":
            refusal = "has no lowering for a write to a tensor that is no input"
        kind = _core.NodeKind.view if _is_view(node) else _core.NodeKind.operation
        self._add_node(node, kind, str(op), arguments, self._refuse(node) or refusal)
        if self._calls_torch:
            self.graph.set_schema(*torch_internals.schema_of(op), _draws_numbers(op, arguments))

    def _add_view_as_dtype(self, node: torch.fx.Node) -> None:
        """Where a copy will not do, PyTorch makes the view, which is no work and no fallback."""
        if self.device.type == "cpu" and not self._calls_torch and not is_seen_to_alias(node):
            self._add_operator(node)
        else:
            refusal = "has no lowering for a view as another dtype that has to share memory"
            self._add_other_view(node, refusal)

    def _add_other_view(self, node: torch.fx.Node, refusal: str) -> None:
        if self._calls_torch or self._has_effects:
            # The plan keeps writes away from what an operation of PyTorch's may have viewed.
            self._add_node(node, _core.NodeKind.operation, str(node.target), refusal=refusal)
        else:
            self._add_node(node, _core.NodeKind.python)

    @functools.cached_property
    def _has_effects(self) -> bool:
        calls = (node for node in self.module.graph.nodes if node.op == "call_function")
        return any(map(torch_internals.has_effect, calls))

    def _is_branching(self, node: torch.fx.Node) -> bool:
        """Whether the node is control flow whose functions cross too, as they do not on a GPU."""
        return self.device.type == "cpu" and not self._calls_torch and bool(ControlFlow.of(node))

    def _add_control_flow(self, node: torch.fx.Node) -> None:
        flow: Any = ControlFlow.of(node)
        arguments = {name: self._argument(x, self._operand) for name, x in flow.arguments.items()}
        self._add_node(node, _core.NodeKind.operation, flow.op, arguments, self._refuse(node))
        for place, function in enumerate(map(self._attribute, flow.functions)):
            private = flow.private_symbols(place, function)
            sizes = self._size.renaming(private, f"c{len(self.nodes)}")
            self.graph.add_branch(self._import_branch(function, sizes).graph)

    def _import_branch(self, module: torch.fx.GraphModule, sizes: Sizes) -> "FxImport":
        def refuse(node: torch.fx.Node) -> str:
            # Only a seed that is an input of the whole graph comes from PyTorch's generator.
            if node.target is SEED:
                return "draws random numbers"
            return refusal_in_branch(node) or self._refuse(node)

        return FxImport(module, device=self.device, refuse=refuse, sizes=sizes)

    def _operand(self, node: torch.fx.Node) -> Any:
        traced = node.meta.get("val")
        if isinstance(traced, int | torch.SymInt | torch.SymBool):
            return self._size(traced)
        if isinstance(traced, float):
            return traced
        if node in self._results:
            return [_core.TensorId(v) if v >= 0 else None for v in self._results[node]]
        return _core.TensorId(self.values[node]) if node in self.values else None

    def _add_node(
        self,
        node: torch.fx.Node,
        kind: _core.NodeKind,
        op: str = "",
        arguments: dict[str, Any] | None = None,
        refusal: str = "",
        uses: list[int] | None = None,
    ) -> None:
        uses = uses or []
        for used in node.all_input_nodes:
            if used.op == "get_attr" and self._is_branching(node) and used not in self.values:
                continue
            # A result that is None still needs its node to have run.
            whole = used if used in self.values or used in self._results else used.args[0]
            uses += [self.values[whole]] if whole in self.values else self._results.get(whole, [])  # type: ignore[arg-type, index]
        barrier = node.op == "call_function" and torch_internals.has_effect(node)
        uses = [value for value in uses if value >= 0]
        results = self._add_results(node)
        self.graph.add_node(
            kind, op, arguments or {}, uses, results, location_of(node), refusal, barrier
        )
        self.nodes.append(node)

    def _add_results(self, node: torch.fx.Node) -> list[int]:
        traced = node.meta.get("val")
        if isinstance(traced, list | tuple):
            results = self._results[node] = [
                -1 if item is None else self._add_traced(node, index)
                for index, item in enumerate(traced)
            ]
            self.origins |= {value: (node, index) for index, value in enumerate(results)}
            return results
        if traced is None and not node.users:
            return []
        if node.target is _ITEM and isinstance(traced, torch.SymBool):
            value = self.graph.add_integer(self._size.unknown_in(traced))
        else:
            value = self._add_traced(node, None)
        self.values[node] = value
        self.origins[value] = (node, None)
        return [value]


def refusal_in_branch(node: torch.fx.Node) -> str:
    """A branch works on its own copies, and has no place in the order of collectives."""
    return "writes a tensor or is a collective" if torch_internals.has_effect(node) else ""


def _draws_numbers(op: Any, arguments: Mapping[str, Any]) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags and arguments.get("dropout_p") != 0


def _is_view(node: torch.fx.Node) -> bool:
    """Whether the results are the first argument's elements, in its memory."""
    if not torch_internals.may_return_view(node.target):
        return False
    source, traced = getattr(node.args[0], "meta", {}).get("val"), node.meta.get("val")
    results = traced if isinstance(traced, list | tuple) else [traced]
    return isinstance(source, torch.Tensor) and all(
        isinstance(result, torch.Tensor)
        and result.dtype == source.dtype
        and result.is_neg() == source.is_neg()
        for result in results
    )


def _is_complex_view(node: torch.fx.Node) -> bool:
    if not torch_internals.may_return_view(node.target):
        return False
    values = (getattr(x, "meta", {}).get("val") for x in (node, node.args[0]))
    return any(isinstance(x, torch.Tensor) and x.is_complex() for x in values)


def base_of(node: Any) -> torch.fx.Node:
    while node.target is operator.getitem or _is_view(node):
        node = node.args[0]
    return node

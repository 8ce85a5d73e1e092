"""The import of an exported graph, which has no Python beside it to do arithmetic on floats."""

import re
from collections.abc import Set
from typing import Any

import torch

from ortbridge import _core, torch_internals
from ortbridge.capture.control_flow import ControlFlow
from ortbridge.capture.fx_import import FxImport, refusal_in_branch
from ortbridge.capture.sizes import Sizes
from ortbridge.exporter.size_conditions import Condition
from ortbridge.exporter.tracing import Traced

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_FLOATS = (float, torch.SymFloat)


def _traced(argument: Any) -> Any:
    return argument.meta.get("val") if isinstance(argument, torch.fx.Node) else argument


class _WithoutPython(FxImport):
    def _obstacle(self, tensor: torch.Tensor) -> str:
        # A file has no devices.
        self.device = tensor.device
        return super()._obstacle(tensor)

    def _add_call(self, node: torch.fx.Node) -> None:
        numbers = [_traced(x) for x in (node, *node.args)]
        if node.target in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.view.dtype):
            self._add_operator(node)
        elif (
            not torch_internals.is_operator(node.target)
            and len(numbers) in (2, 3)
            and all(isinstance(x, _NUMBERS) for x in numbers)
            and any(isinstance(x, _FLOATS) for x in numbers)
        ):
            name = getattr(node.target, "__name__", "").lstrip("_").removeprefix("sym_")
            operands = [self._argument(x, self._operand) for x in node.args]
            arguments = {"function": name} | dict(zip("xy", operands, strict=False))
            self._add_node(node, _core.NodeKind.operation, "python.arithmetic", arguments)
        else:
            super()._add_call(node)

    def _is_branching(self, node: torch.fx.Node) -> bool:
        return ControlFlow.of(node) is not None

    def _import_branch(self, module: torch.fx.GraphModule, sizes: Sizes) -> FxImport:
        return _WithoutPython(module, device=self.device, refuse=refusal_in_branch, sizes=sizes)

    def _add_other_view(self, node: torch.fx.Node, refusal: str) -> None:
        self._add_operator(node)


class ExportImport(_WithoutPython):
    def __init__(self, traced: Traced) -> None:
        frozen = {i for i, name in enumerate(traced.input_names) if name in traced.weights}
        super().__init__(traced.module, device=traced.device, frozen=frozen, sizes=Sizes(False))
        for condition in traced.conditions:
            self._add_check(condition, traced.size_names.keys())

    def _add_check(self, condition: Condition, symbols: Set[str]) -> None:
        holds = self._size(condition.holds)
        # A condition in floats has only its warning.
        if set(holds.symbols()) <= symbols:
            # The file should not tell where its source lay.
            text = re.sub(r"\(\S*/", "(", condition.text)
            arguments = {"holds": holds, "message": f"this file is right only where {text}"}
            kind = _core.NodeKind.operation
            self.graph.add_node(kind, "ortbridge.require", arguments, [], [], "", "", True)
            self.nodes.append(self.module.graph.output_node())

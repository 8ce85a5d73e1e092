"""The operators whose functions become regions, and what each takes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols


@dataclasses.dataclass
class ControlFlow:
    """src/ops/control/ reads the arguments by these names."""

    op: str
    functions: Sequence[Node]
    arguments: dict[str, Any]

    @staticmethod
    def of(node: Node) -> "ControlFlow | None":
        if getattr(node.target, "namespace", None) != "higher_order":
            return None
        name, given = node.target.name(), list[Any](node.args)  # type: ignore[union-attr]
        if name == "cond":
            functions, own, captured = given[1:3], {"pred": given[0]}, given[3]
        elif name in ("while_loop", "while_loop_stack_output"):
            state, counters = _parted(given[2])
            functions, own, captured = given[:2], {"state": state, "counters": counters}, given[3]
        elif name == "scan":
            functions, own = given[:1], {"state": given[1], "sequences": given[2]}
            captured = given[3]
        elif name == "map_impl":
            functions, own, captured = given[:1], {"state": [], "sequences": given[1]}, given[2]
        else:
            return None
        tensors, integers = _parted(captured)
        arguments = own | {"tensors": tensors, "integers": integers}
        return ControlFlow(f"higher_order.{name}", functions, arguments)

    def private_symbols(self, place: int, function: GraphModule) -> set[str]:
        """A loop's condition is lowered beside other code, so its symbols need their own names."""
        if "counters" not in self.arguments or place != 0:
            return set()
        outer = [x for key in ("state", "tensors", "integers") for x in self.arguments[key]]
        return _symbols(function.graph.nodes) - _symbols(outer)


def _parted(operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The tensors, and the integers."""
    traced = [x.meta.get("val") if isinstance(x, Node) else x for x in operands]
    return tuple(  # type: ignore[return-value]
        [x for x, value in zip(operands, traced, strict=True) if isinstance(value, kind)]
        for kind in (torch.Tensor, int | torch.SymInt | torch.SymBool)
    )


def _symbols(nodes: Any) -> set[str]:
    values = (node.meta.get("val") for node in nodes if isinstance(node, Node))
    kinds = torch.Tensor | torch.SymInt | torch.SymBool
    return {str(s) for x in values if isinstance(x, kinds) for s in free_unbacked_symbols(x)}

"""A file holds one side of each branch on a dynamic size. This finds those, and tells the user."""

import dataclasses
import re
import sysconfig
import traceback
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ortbridge.torch_internals import exporting
from ortbridge.user_code import LIBRARIES

# Where PyTorch checks that an operator takes its operands. The file's operator demands the same.
_CHECKS = {"infer_size", "_view_unbacked_meta", "_broadcast_in_dim_meta", "expand"}
_CHECKS |= {"_broadcast_shapes", "_get_unfold_shape_stride"}
# A pool that rounds up may drop its last window, which is a true branch.
_BRANCH_OF_POOLS = "pooling_output_shape_pad_lr"
# This only chooses a library for the convolution.
_CHOICE_OF_KERNEL = "conv"


@dataclasses.dataclass
class Condition:
    holds: torch.SymBool
    text: str


def branches(
    program: torch.export.ExportedProgram, names: Mapping[str, str], lines: Mapping[Any, str]
) -> list[Condition]:
    """The conditions outside which the file might give another answer than the model."""
    found: dict[str, Condition] = {}
    for condition, holds, place in exporting.conditions_on_sizes(program):
        if _is_inside_pytorch(place) and _fixes_at_one(condition):
            raise ValueError(
                f"ortbridge: {_named(condition.lhs, names)} cannot be dynamic, as the model "
                "broadcasts it. Leave it out of dynamic_shapes."
            )
        if _is_inside_pytorch(place) and _holds_by_name(holds.node.expr, names):
            continue
        if not (_is_needless(condition, place) or _always_holds(holds.node.expr)):
            # Tracing may since have found a symbol to be another, which has the user's name.
            text = _named(holds.node.expr if holds.node.expr.free_symbols else condition, names)
            line = lines.get(condition, f"{place.filename}:{place.lineno}")
            found.setdefault(text, Condition(holds, f"{text} ({line})"))
    for size in _squeezed_sizes(program.graph):
        text = f"{_named(size, names)} is not 1"
        if size.node.hint == 1:
            raise ValueError(
                f"ortbridge: the model squeezes a dynamic size, so a file is right only if {text}. "
                "Give an example in which it is larger, or leave it out of dynamic_shapes."
            )
        found.setdefault(text, Condition(size != 1, f"{text} (it is squeezed)"))
    return list(found.values())


def fixes_a_number(program: torch.export.ExportedProgram) -> bool:
    """Whether the model took something that follows from a dynamic size as a plain number."""
    return any(
        condition.is_Equality and condition.rhs.is_number and not _is_inside_pytorch(place)
        for condition, _, place in exporting.conditions_on_sizes(program)
    )


def warn_of(conditions: list[Condition]) -> None:
    if conditions:
        warnings.warn(
            "ortbridge: the model branches on a dynamic size, and the file holds only the branch "
            "that the example took. It is right only where "
            f"{'; and '.join(condition.text for condition in conditions)}.",
            stacklevel=4,
        )


def _is_inside_pytorch(place: traceback.FrameSummary) -> bool:
    return place.filename.startswith(LIBRARIES)


def _fixes_at_one(condition: Any) -> bool:
    return condition.is_Equality and condition.lhs.is_Symbol and condition.rhs == 1


def _holds_by_name(condition: Any, names: Mapping[str, str]) -> bool:
    """Sizes of one name are equal."""
    symbols = condition.free_symbols
    chosen = {names.get(symbol.name, symbol.name): symbol for symbol in symbols}
    same = condition.subs({s: chosen[names.get(s.name, s.name)] for s in symbols})
    return not same.free_symbols and bool(same)


def _always_holds(condition: Any) -> bool:
    """`view(batch, -1)` of a length that is a sum leaves a division, which PyTorch keeps."""
    for part in condition.find(lambda each: type(each).__name__ == "FloorDiv"):
        if (quotient := (part.args[0] / part.args[1]).cancel()).as_numer_denom()[1] == 1:
            condition = condition.xreplace({part: quotient})
    return not condition.free_symbols and bool(condition)


def _is_needless(condition: Any, place: traceback.FrameSummary) -> bool:
    if place.name == _BRANCH_OF_POOLS:
        return False
    if place.filename.endswith("torch/_meta_registrations.py"):
        return True
    if _is_inside_pytorch(place):
        return place.name in (*_CHECKS, _CHOICE_OF_KERNEL) or _sets_aside_tiny_sizes(condition)
    return place.filename.startswith(sysconfig.get_path("purelib")) and _excludes_one(condition)


def _sets_aside_tiny_sizes(condition: Any) -> bool:
    """PyTorch asks whether a length is 0 or 1 to work out strides, which a file does not have."""
    if not condition.is_Relational:
        return (any if type(condition).__name__ == "Or" else all)(
            map(_sets_aside_tiny_sizes, condition.args)
        )
    condition = condition.reversed if condition.lhs.is_number else condition
    # A stride is a multiple of a length.
    factor, _ = condition.lhs.as_coeff_Mul()
    bounds = {"!=": (0, 1, factor), ">": (-1, 0, 1), ">=": (0, 1, 2)}.get(condition.rel_op, ())
    is_remainder = "Mod" in type(condition.lhs).__name__
    is_length = not condition.lhs.is_Add or all(term.is_Symbol for term in condition.lhs.args)
    return condition.rhs in bounds and not is_remainder and is_length


def _named(expression: Any, names: Mapping[str, str]) -> str:
    return re.sub(r"\b[su]\d+\b", lambda found: names.get(found[0], found[0]), str(expression))


def _squeezed_sizes(graph: torch.fx.Graph) -> Iterator[Any]:
    for node in graph.nodes:
        if not str(node.target).startswith(("aten.squeeze.", "aten.squeeze_.")):
            continue
        shape = node.all_input_nodes[0].meta["val"].shape
        axes: Any = node.args[1] if len(node.args) > 1 else range(len(shape))
        for axis in ([axes] if isinstance(axes, int) else axes) if shape else ():
            size = shape[axis]
            if (
                isinstance(size, torch.SymInt)
                and not str(size).isdigit()
                and not statically_known_true(size > 1)
            ):
                yield size


def _excludes_one(condition: Any) -> bool:
    """Libraries take a shortcut for a single token or sample, which the long way serves too."""
    is_about_one = all(atom.is_Symbol or atom in (0, 1) for atom in condition.atoms())
    return is_about_one and bool(condition.subs(dict.fromkeys(condition.free_symbols, 2)))

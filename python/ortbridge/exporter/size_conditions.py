"""A file holds one side of each branch on a dynamic size. This tells the user of those."""

import re
import sysconfig
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ortbridge import torch_internals
from ortbridge.torch_internals import exporting


def warn_of_branches(program: torch.export.ExportedProgram, names: Mapping[str, str]) -> None:
    lines: dict[str, str] = {}
    for condition, place in exporting.conditions_on_sizes(program):
        text = _named(condition, names)
        # A pool that rounds up may drop its last window, which is a true branch.
        is_branch = place.name == "pooling_output_shape_pad_lr"
        if place.filename.startswith(torch_internals.TORCH_FOLDER) and not is_branch:
            if condition.is_Equality and condition.lhs.is_Symbol and condition.rhs == 1:
                raise ValueError(
                    f"ortbridge: {_named(condition.lhs, names)} cannot be dynamic, as the model "
                    "broadcasts it. Leave it out of dynamic_shapes."
                )
            continue  # What else PyTorch's operators demand of a size, they demand in the file too.
        if place.filename.startswith(sysconfig.get_path("purelib")) and _excludes_one(condition):
            continue
        lines.setdefault(text, f"{text} ({place.filename}:{place.lineno})")
    for size in _squeezed_sizes(program.graph):
        text = f"{_named(size, names)} is not 1"
        if size.node.hint == 1:
            raise ValueError(
                f"ortbridge: the model squeezes a dynamic size, so a file is right only if {text}. "
                "Give an example in which it is larger, or leave it out of dynamic_shapes."
            )
        lines.setdefault(text, f"{text} (it is squeezed)")
    if lines:
        warnings.warn(
            "ortbridge: the model branches on a dynamic size, and the file holds only the branch "
            f"that the example took. It is right only where {'; and '.join(lines.values())}.",
            stacklevel=4,
        )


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

"""A file holds one side of each branch on a dynamic size. This says so."""

import re
import sysconfig
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from ortbridge import torch_internals


def warn_of_branches(program: torch.export.ExportedProgram, names: Mapping[str, str]) -> None:
    lines = {}
    for condition, place in torch_internals.conditions_on_sizes(program):
        # What PyTorch's operators demand of a size, they demand in the file too.
        if place.filename.startswith(torch_internals.TORCH_FOLDER):
            continue
        if place.filename.startswith(sysconfig.get_path("purelib")) and _is_about_one(condition):
            continue
        text = re.sub(r"\b[su]\d+\b", lambda found: names.get(found[0], found[0]), str(condition))
        lines.setdefault(text, f"{text} ({place.filename}:{place.lineno})")
    if lines:
        warnings.warn(
            "ortbridge: the model branches on a dynamic size, and the file holds only the branch "
            f"that the example took. It is right only where {'; and '.join(lines.values())}.",
            stacklevel=4,
        )


def _is_about_one(condition: Any) -> bool:
    """Libraries take a shortcut for a single token or sample, with the same result."""
    return all(atom.is_Symbol or atom in (0, 1) for atom in condition.atoms())

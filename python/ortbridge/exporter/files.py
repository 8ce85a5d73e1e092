"""Writes an exported model so that its path always holds a whole one, the earlier or the new."""

import contextlib
import ctypes
import itertools
import mmap
import os
import re
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import torch

from ortbridge import _core
from ortbridge.session import Session


def checked_target(path: Path) -> Path:
    """Fails now, and not after all the work, where the path cannot be written."""
    target = path.resolve()
    if target.is_dir():
        raise IsADirectoryError(f"ortbridge: '{path}' is a folder. Give the name of a file.")
    if target.exists() and not target.is_file():
        raise ValueError(f"ortbridge: '{path}' is not a regular file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"ortbridge: the folder '{path.parent}' does not exist.")
    return target


def write(compiled: _core.Export, tensors: Mapping[str, torch.Tensor], target: Path) -> None:
    """Nothing is overwritten but by one rename, so new external data gets a name of its own."""
    weights = compiled.weights
    stale = _external_files_of(target)
    draft = target.with_name(f".ortbridge-{secrets.token_hex(8)}.tmp")
    data = None
    model = open(draft, "xb")  # noqa: SIM115
    try:
        with model, contextlib.ExitStack() as stack:
            if any(weight.offset is not None for weight in weights):
                data = stack.enter_context(_new_external_file(target))
            first, *pieces = compiled.pieces(
                os.fsencode(os.path.basename(data.name) if data else "")
            )
            model.write(first)
            for weight, piece in zip(weights, pieces, strict=True):
                model.write(piece)
                if data is None or weight.offset is None:
                    _write_weight(weight, tensors, model)
                else:
                    data.seek(weight.offset)
                    _write_weight(weight, tensors, data)
            for file in filter(None, (model, data)):
                file.flush()
                os.fsync(file.fileno())
                if target.exists():
                    shutil.copymode(target, file.name)
        os.replace(draft, target)
    finally:
        if draft.exists():
            draft.unlink()
            stale = [Path(data.name)] if data else []
        for path in stale:
            path.unlink(missing_ok=True)


def _write_weight(
    weight: _core.Weight, tensors: Mapping[str, torch.Tensor], file: BinaryIO
) -> None:
    sources = [tensors[name].detach().cpu().resolve_neg().contiguous() for name in weight.sources]
    (value,) = _prepare(weight.recipe, sources) if weight.recipe else sources
    if value.nbytes != weight.nbytes:
        raise RuntimeError(f"ortbridge: {weight.name} changed its size during the export.")
    if value.nbytes:
        file.write((ctypes.c_char * value.nbytes).from_address(value.data_ptr()))


def _prepare(recipe: bytes, sources: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    return Session(recipe)(*sources)


def _new_external_file(target: Path) -> BinaryIO:
    for number in itertools.count():
        with contextlib.suppress(FileExistsError):
            return open(f"{target}.{number}.data" if number else f"{target}.data", "xb")
    raise AssertionError


def _external_files_of(target: Path) -> list[Path]:
    """The files that an earlier export to `target` wrote beside it, and that it still names."""
    pattern = re.compile(re.escape(target.name) + r"(\.\d+)?\.data")
    beside = [path for path in target.parent.iterdir() if pattern.fullmatch(path.name)]
    if not (beside and target.exists() and target.stat().st_size):
        return []
    with open(target, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as model:
        return [path for path in beside if model.find(os.fsencode(path.name)) >= 0]

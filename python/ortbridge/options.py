"""The options that the backend and ORTModule take."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ortbridge.formats import FORMATS
from ortbridge.runtime import providers as execution_providers

ENVIRONMENT_VARIABLE = "ORTBRIDGE_OPTIONS"


@dataclasses.dataclass(frozen=True)
class Options:
    strict: bool = False
    freeze: bool = False
    providers: execution_providers.Requested = None
    threads: int | None = None
    torch_ops: tuple[str, ...] = ()
    dump_dir: Path | None = None
    session_options: Mapping[str, str] = dataclasses.field(default_factory=dict)
    quantize: str | None = None
    keep_precision: tuple[str, ...] = ()

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None, *, environment: bool = True) -> "Options":
        """Checks `given`, and fills in what it lacks from the environment."""
        if not isinstance(given, Mapping | None):
            raise TypeError(f"ortbridge: options must be a dict, not {given!r}.")
        values = {}
        defaults = _defaults() if environment else {}
        for source, entries in ((f" in {ENVIRONMENT_VARIABLE}", defaults), ("", given or {})):
            for name, value in entries.items():
                if name not in _CHECKS:
                    raise ValueError(
                        f"ortbridge: unknown option {name!r}{source}. "
                        f"The options are {', '.join(_CHECKS)}."
                    )
                values[name] = value
        return cls(**{k: _CHECKS[k](k, value) for k, value in values.items() if value is not None})

    def given(self) -> dict[str, Any]:
        """The options that differ from their defaults, as `parse` takes them."""
        defaults = vars(Options())
        return {name: value for name, value in vars(self).items() if value != defaults[name]}

    def leaves_to_torch(self, op: object) -> bool:
        """Whether `torch_ops` names this operator, with or without its overload."""
        name = str(op)
        return name in self.torch_ops or name.rpartition(".")[0] in self.torch_ops


def _defaults() -> Mapping[str, Any]:
    text = os.environ.get(ENVIRONMENT_VARIABLE, "").strip() or "{}"
    try:
        defaults = json.loads(text)
    except json.JSONDecodeError:
        defaults = None
    if not isinstance(defaults, dict):
        raise ValueError(
            f"ortbridge: {ENVIRONMENT_VARIABLE} must be a JSON object, "
            f'such as {{"strict": true}}, not {text!r}.'
        )
    return defaults


def _wrong(name: str, wanted: str, value: object) -> str:
    return f"ortbridge: the option {name} must be {wanted}, not {value!r}."


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, int) or value not in (0, 1):
        raise TypeError(_wrong(name, "True or False", value))
    return bool(value)


def _threads(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(_wrong(name, "a whole number", value))
    if not 1 <= value <= 4096:
        raise ValueError(_wrong(name, "from 1 to 4096", value))
    return value


def _providers(name: str, value: Any) -> execution_providers.Requested:
    if not isinstance(value, list | tuple):
        raise TypeError(_wrong(name, 'a list, such as ["CPUExecutionProvider"]', value))
    return value


def _operators(name: str, value: object) -> tuple[str, ...]:
    if not isinstance(value, list | tuple | set | frozenset):
        raise TypeError(_wrong(name, 'a list, such as ["aten.topk"]', value))
    names = tuple(str(op).replace("::", ".").removeprefix("torch.ops.") for op in value)
    for op in names:
        if "." not in op or not callable(operator_named(op)):
            raise ValueError(
                f"ortbridge: {name} names {op!r}, which is no operator of PyTorch's. "
                f'Write it as in "aten.topk" or "aten.add.Tensor".'
            )
    # A traced graph has the out-of-place form of each operator.
    pure = (re.sub(r"^(aten\.\w*[^_])_(?=\.|$)", r"\1", op) for op in names)
    return tuple(dict.fromkeys([*names, *(op for op in pure if callable(operator_named(op)))]))


def operator_named(name: str) -> Any:
    found: object = torch.ops
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def _folder(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(_wrong(name, "the path of a folder", value))
    folder = Path(value).absolute()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"ortbridge: {name} must be a folder, but '{folder}' is a file.")
    return folder


def _entries(name: str, value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise TypeError(_wrong(name, "a dict of ONNX Runtime's session config entries", value))
    return {str(k): str(int(v) if isinstance(v, bool) else v) for k, v in value.items()}


def _format(name: str, value: object) -> str | None:
    if value is False:
        return None
    # A dtype of that name means the same.
    text = str(value).strip().lower().removeprefix("torch.")
    if text not in FORMATS:
        raise ValueError(_wrong(name, f"one of {', '.join(map(repr, FORMATS))}", value))
    return text


def _layer_names(name: str, value: object) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple | set | frozenset) or not all(
        isinstance(each, str) for each in names
    ):
        raise TypeError(_wrong(name, 'a list of names, such as ["lm_head"]', value))
    return tuple(each.strip() for each in names)


_CHECKS: dict[str, Any] = {
    "strict": _flag,
    "freeze": _flag,
    "providers": _providers,
    "threads": _threads,
    "torch_ops": _operators,
    "dump_dir": _folder,
    "session_options": _entries,
    "quantize": _format,
    "keep_precision": _layer_names,
}

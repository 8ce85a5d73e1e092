"""Describes Python objects so that another process can tell whether its own behave the same.

Dynamo compares functions and classes by address. Here they are compared by the code that is in
memory, so a file's date means nothing, and a method that was replaced at run time is seen.
"""

import collections
import enum
import functools
import hashlib
import logging
import sys
import types
from typing import Any

import torch


class Unprovable(Exception):
    """Another process could not be sure that what was compiled still holds. Says why."""


_ATOMS = frozenset(
    {type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo}
)
_NATIVE = (
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
)
_CACHED_FUNCTION = type(functools.cache(len))
_IMMUTABLE_TYPE = 1 << 8


def is_plain(value: object) -> bool:
    """Whether a copy of the value is as good as the value."""
    if type(value) in (tuple, frozenset, torch.Size):
        return all(map(is_plain, value))  # type: ignore[call-overload]
    return type(value) in _ATOMS


def _hashed(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


class Fingerprints:
    """Remembers what it has described, so it serves for one moment only."""

    def __init__(self) -> None:
        # By identity. The object is held, so that no other can take its address.
        self._known: dict[int, tuple[object, str]] = {}
        self._versions: dict[str, str] = {}
        # All the code that the descriptions so far stand for.
        self.codes: set[types.CodeType] = set()

    def of(self, value: Any) -> str:
        """Raises `Unprovable` for an object that has a state of its own."""
        kind = type(value)
        if kind in _ATOMS:
            return repr(value)
        if id(value) not in self._known:
            self._known[id(value)] = value, "itself"
            try:
                self._known[id(value)] = value, self._describe(value, kind)
            except Unprovable:
                del self._known[id(value)]
                raise
        return self._known[id(value)][1]

    def name_of(self, value: Any) -> str:
        """For a class or a function: where it comes from, with the version of that library."""
        module = str(getattr(value, "__module__", None))
        return f"{module}.{getattr(value, '__qualname__', '')}{self._version(module)}"

    def _describe(self, value: Any, kind: type) -> str:
        if kind is types.CodeType:
            return self._code(value)
        if kind is types.FunctionType:
            return self._function(value)
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, types.ModuleType):
            return f"module {value.__name__}{self._version(value.__name__)}"
        if issubclass(kind, enum.Enum):
            return f"{self.of(kind)} {value.name} {self.of(value.value)}"
        if issubclass(kind, tuple | list) and not getattr(value, "__dict__", None):
            return _hashed(self.of(kind), *map(self.of, value))
        if kind in (set, frozenset):
            return _hashed(kind.__name__, *sorted(map(self.of, value)))
        if kind in (dict, collections.OrderedDict, torch.fx.immutable_collections.immutable_dict):
            return _hashed("dict", *map(self.of, value.items()))
        if issubclass(kind, torch.nn.Module):  # Only one that holds no tensor gets through.
            return _hashed(self.of(kind), self.of(vars(value)))
        if kind is slice:
            return _hashed("slice", self.of((value.start, value.stop, value.step)))
        if kind is functools.partial:
            return _hashed("partial", self.of((value.func, value.args, value.keywords)))
        if kind is _CACHED_FUNCTION:
            return self.of(value.__wrapped__)
        if kind is types.MethodType:
            return _hashed("method", self.of(value.__func__), self.of(value.__self__))
        if kind is types.BuiltinFunctionType:
            return (
                f"{self.name_of(value)} of {self.of(value.__self__)}"
                if _is_bound(value)
                else (self.name_of(value))
            )
        if kind in _NATIVE:
            return f"{self.name_of(value.__objclass__)}.{value.__name__}"
        if isinstance(value, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
            return f"operator {value}"
        if kind is logging.Logger:
            return f"logger {value.name}"
        if kind.__module__ == "typing" or _is_numpys_constant(value):
            return f"{self.name_of(kind)} {value!r}"
        if hasattr(kind, "__members__") and kind.__module__.startswith("torch."):
            return repr(value)  # An enumeration of PyTorch's C++.
        raise Unprovable(f"it depends on one particular {kind.__name__}")

    def _code(self, code: types.CodeType) -> str:
        self.codes.add(code)
        return _hashed(
            (code.co_code, code.co_flags, getattr(code, "co_exceptiontable", b"")),
            (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount),
            (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars),
            # Messages name lines.
            (code.co_name, code.co_firstlineno, code.co_linetable),
            *map(self.of, code.co_consts),
        )

    def _function(self, function: types.FunctionType) -> str:
        if getattr(function, "_dynamo_marked_constant", False):
            raise Unprovable(f"the result of {function.__name__} is taken for a constant")
        held = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        held += function.__annotations__.values()
        for cell in function.__closure__ or ():
            try:
                held.append(cell.cell_contents)
            except ValueError:
                held.append(None)
        return _hashed(self.name_of(function), self.of(function.__code__), *map(self._held, held))

    def _class(self, kind: type) -> str:
        if kind.__flags__ & _IMMUTABLE_TYPE:
            return self.name_of(kind)
        members = [
            (name, self._held(member))
            for name, member in sorted(vars(kind).items(), key=lambda item: str(item[0]))
            # Python adds data such as `__slotnames__` to a class whenever it first needs them.
            if callable(member) or hasattr(type(member), "__get__") or str(name)[:2] != "__"
        ]
        return _hashed(self.name_of(kind), members, *map(self.of, kind.__bases__))

    def _held(self, value: Any) -> str:
        """What a class or a function holds. Dynamo guards the data that it reads, but not code."""
        kind = type(value)
        if kind in (staticmethod, classmethod, types.MethodType):
            return f"{kind.__name__} {self._held(value.__func__)}"
        if kind is property:
            return _hashed(*map(self._held, (value.fget, value.fset, value.fdel)))
        if kind in (functools.cached_property, functools.partial, functools.partialmethod):
            return self._held(value.func)
        if kind is _CACHED_FUNCTION:
            return self._held(value.__wrapped__)
        if kind is types.FunctionType or is_plain(value):
            return self.of(value)
        if issubclass(kind, type) or kind is types.BuiltinFunctionType:
            return self.name_of(value)
        return ""

    def _version(self, module: str) -> str:
        library = module.partition(".")[0]
        if library not in self._versions:
            version = getattr(sys.modules.get(library), "__version__", None)
            self._versions[library] = f" {version}" if isinstance(version, str) else ""
        return self._versions[library]


def _is_bound(builtin: Any) -> bool:
    """A function of an extension is bound to its module, or to a record of the binding library."""
    owner = builtin.__self__
    is_record = type(owner).__name__.startswith(("PyCapsule", "pybind11_"))
    return not (owner is None or is_record or isinstance(owner, types.ModuleType))


def _is_numpys_constant(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.generic | numpy.dtype | numpy.ufunc)

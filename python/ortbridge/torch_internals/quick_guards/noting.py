"""Notes in a snapshot all that a guard reads, where that takes no Python code to read again."""

import collections
import dataclasses
import enum
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ortbridge.torch_internals.quick_guards.reading import ABSENT, Method, Reader, Unsteady

# What these ask of a value cannot change while it is the same object, of the same class.
_OF_THE_OBJECT = {
    *("TYPE_MATCH", "ID_MATCH", "CLASS_MATCH", "MODULE_MATCH", "FUNCTION_MATCH", "BUILTIN_MATCH"),
    *("NONE_MATCH", "NOT_NONE_MATCH", "BOOL_MATCH"),
}
_BY_VALUE = {"CONSTANT_MATCH", "EQUALS_MATCH"}
_FIXED = (bool, int, float, str, bytes, type(None), types.CodeType, torch.dtype, torch.device)


def _is_fixed(value: object) -> bool:
    if type(value) in (tuple, frozenset, torch.Size):
        return all(map(_is_fixed, value))  # type: ignore[call-overload]
    return type(value) in _FIXED or isinstance(value, enum.Enum)


@dataclasses.dataclass(frozen=True)
class _Varying:
    """A value that a call brings with it, on the way to a module or a function."""

    value: Any


class Taken(NamedTuple):
    snapshot: Any
    # The addresses of its tensors that are no parameters.
    buffers: set[int]
    # It compares addresses, so these must not be freed. None of them can hold a model.
    constants: list[Any]


class Notes:
    """A guard's path may start in the frame's globals, or pass through an *anchor*.

    That is a module or a function among the frame's variables, which is looked up at each call.
    """

    def __init__(self, snapshot: Any, variables: dict[str, Any], scope: dict[str, Any]) -> None:
        self.snapshot = snapshot
        self.anchors: list[Any] = []
        # The sizes and strides of the tensors.
        self.layouts: dict[Any, Any] = {}
        self.buffers: set[int] = set()
        self._scopes = {"L": variables, "G": scope}
        self._read = Reader(snapshot)
        self._values: dict[Any, Any] = {}
        self._fixed: set[str] = set()
        self._tensors: dict[int, torch.Tensor] = {}
        self.constants: list[Any] = []

    def take(
        self, guards: Iterable[Any], ordered: Any, layouts: Any
    ) -> tuple[list[Any], list[Any]]:
        """The guards that the snapshot stands for, and the others."""
        noted, left, guards = [], [], list(guards)
        self._fixed = {g.name for g in guards if g.create_fn_name() in _BY_VALUE}
        with torch._C.DisableTorchFunction():
            for guard in guards:
                try:
                    self._note(guard, layouts)
                    noted.append(guard)
                except Exception:  # Mostly Unsteady. Dynamo can check any guard.
                    left.append(guard)
            for source in ordered:
                if type(value := self._values.get(source)) in (dict, collections.OrderedDict):
                    self._read.whole(value)
            tensors = list(self._tensors.values())
            checks = torch._C._dynamo.guards.TensorGuards(
                *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
            )
        self.snapshot.note_tensors(tensors, checks.check)
        return noted, left

    def result(self) -> Taken:
        return Taken(self.snapshot, self.buffers, self.constants)

    def _note(self, guard: Any, layouts: Any) -> None:
        kind, given = guard.create_fn_name(), getattr(guard.create_fn, "keywords", {})
        value, read = self._steady(guard.originating_source), self._read
        if isinstance(value, Method) and kind != "TYPE_MATCH":
            raise Unsteady
        if kind == "TYPE_MATCH" and type(value) in (int, float) and guard.name not in self._fixed:
            raise Unsteady  # It may count the calls.
        if kind in _OF_THE_OBJECT or (kind in _BY_VALUE and _is_fixed(value)):
            return
        if kind == "CLOSURE_MATCH":
            if type(value) is types.FunctionType:
                self._kept(read.attribute(value, "__code__"))
        elif kind in ("SEQUENCE_LENGTH", "EMPTY_NN_MODULE_HOOKS_DICT"):
            read.length(value)
        elif kind == "DICT_KEYS_MATCH":
            self.constants += [key for key in read.whole(value) if _is_fixed(key)]
        elif kind in ("DICT_CONTAINS", "DICT_NOT_CONTAINS"):
            read.entry(value, given["key"])
        elif kind == "NOT_PRESENT_IN_GENERIC_DICT":
            read.entry(read.attribute(value, "__dict__", is_generic=True), given["attr"])
        elif kind == "HASATTR":
            read.attribute(value, given["attr"])
        elif kind == "DUPLICATE_INPUT":
            self._steady(given["source_b"])
        elif kind == "TENSOR_MATCH":
            self._note_tensor(value, guard.originating_source, layouts)
        else:
            raise Unsteady

    def _note_tensor(self, tensor: Any, source: Any, layouts: Any) -> None:
        layout = layouts.get(source, {})
        numbers = (*layout.get("size", [None]), *layout.get("stride", ()))
        is_plain = (
            type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        )
        if not is_plain or any(type(number) is not int for number in numbers):
            raise Unsteady
        self.layouts[source] = {"size": tuple(layout["size"]), "stride": tuple(layout["stride"])}
        self._tensors[id(tensor)] = tensor
        if type(tensor) is torch.Tensor:
            self.buffers.add(id(tensor))

    def _kept(self, value: Any) -> Any:
        if value is ABSENT:
            raise Unsteady
        if _is_fixed(value):
            self.constants.append(value)
        return value

    def _steady(self, source: Any) -> Any:
        if isinstance(value := self._value(source), _Varying):
            raise Unsteady
        return value

    def _value(self, source: Any) -> Any:
        if (value := self._values.get(source, ABSENT)) is ABSENT:
            value = self._values[source] = self._find(source)
        return value

    def _find(self, source: Any) -> Any:
        from torch._dynamo import source as kinds

        if type(source) is kinds.GlobalSource:
            return self._kept(self._read.entry(self._scopes["G"], source.global_name))
        if type(source) is kinds.LocalSource:
            return self._brought(source, self._scopes["L"].get(source.local_name))
        if not isinstance(source, torch._guards.ChainedSource):
            raise Unsteady
        base = self._value(source.base)
        if isinstance(source, kinds.NNModuleSource):
            return base
        if not isinstance(base, _Varying):
            return self._kept(self._step(source, base))
        if isinstance(base.value, torch.Tensor) or not isinstance(
            source, kinds.AttrSource | kinds.GetItemSource | kinds.DictGetItemSource
        ):
            raise Unsteady
        try:
            return self._brought(source, eval(source.name, dict(self._scopes)))
        except Exception as error:
            raise Unsteady from error

    def _brought(self, source: Any, value: Any) -> Any:
        if not isinstance(value, torch.nn.Module | types.FunctionType):
            return _Varying(value)
        self.anchors.append(source)
        self._read.note(value)
        return value

    def _step(self, source: Any, base: Any) -> Any:
        from torch._dynamo import source as kinds

        kind, read = type(source), self._read
        if isinstance(source, kinds.AttrSource):
            return read.attribute(base, source.member)
        if kind is kinds.GenericAttrSource:
            return read.attribute(base, source.member, is_generic=True)
        names = {
            kinds.CodeSource: "__code__",
            kinds.ClosureSource: "__closure__",
            kinds.TypeMROSource: "__mro__",
            kinds.TypeDictSource: "__dict__",
        }
        if kind in names:
            return read.attribute(base, names[kind])
        if kind is kinds.TypeSource and not isinstance(base, Method):
            return read.note(type(base))
        if kind is kinds.DefaultsSource:
            return read.member(read.attribute(base, source.field), source.idx_key)
        if kind is kinds.ConstDictKeySource:
            return read.note(list(read.whole(base))[source.index])
        if kind in (kinds.DictGetItemSource, kinds.DictSubclassGetItemSource, kinds.GetItemSource):
            is_source = isinstance(source.index, torch._guards.Source)
            return read.member(base, self._steady(source.index) if is_source else source.index)
        raise Unsteady

"""Reads attributes and members as Python would, and notes each object that decides the result."""

import collections
import dataclasses
import types
from typing import Any

import torch

ABSENT: Any = object()
_DICTS = (dict, collections.OrderedDict)
# Their getters are C's. Some of them make a new object each time, which `_field` finds out.
_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_PLAIN_LOOKUPS = (
    object,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
    types.CellType,
    property,
    staticmethod,
    classmethod,
    dict,
    tuple,
    list,
)


class Unsteady(Exception):
    """The value could change with no change to what a snapshot notes."""


@dataclasses.dataclass(frozen=True)
class Method:
    """Stands for a bound method, which is another object at each lookup."""

    function: Any
    owner: Any


@dataclasses.dataclass(frozen=True)
class _ClassDict:
    owner: type


def _in_class(kind: type, name: str) -> Any:
    return next((vars(owner)[name] for owner in kind.__mro__ if name in vars(owner)), ABSENT)


_LOOKUPS = {_in_class(kind, "__getattribute__") for kind in _PLAIN_LOOKUPS}


class Reader:
    """Each method takes only a value that this reader has given, or has been told to `note`."""

    def __init__(self, snapshot: Any) -> None:
        self._snapshot = snapshot
        # By address, the place in the snapshot and the object.
        self._places: dict[int, tuple[int, Any]] = {}
        self._done: set[tuple[int, object]] = set()

    def note(self, value: Any) -> Any:
        if (
            id(value) not in self._places
            and value is not ABSENT
            and type(value) not in (bool, int, float, str, type(None))
        ):
            self._places[id(value)] = self._snapshot.note(value), value
        return value

    def _is_new(self, value: object, part: object) -> bool:
        count = len(self._done)
        self._done.add((id(value), part))
        return len(self._done) > count

    def _place_of(self, container: Any, *kinds: type) -> int:
        if type(container) not in kinds:
            raise Unsteady
        return self._places[id(self.note(container))][0]

    def length(self, container: Any) -> None:
        self._snapshot.note_length(self._place_of(container, *_DICTS, list, tuple))

    def whole(self, container: Any) -> Any:
        """Gives a dict's keys, in the order that Dynamo sees."""
        place = self._place_of(container, *_DICTS, list, tuple)
        if self._is_new(container, ...):
            self._snapshot.note_all_members(place)
        return dict.keys(container) if isinstance(container, dict) else container

    def entry(self, mapping: Any, key: Any) -> Any:
        if isinstance(mapping, _ClassDict):
            return self.note(vars(mapping.owner).get(key, ABSENT))
        place = self._place_of(mapping, *_DICTS)
        if type(key) not in (str, int, bytes):
            raise Unsteady
        if self._is_new(mapping, key):
            self._snapshot.note_entry(place, key)
        return self.note(dict.get(mapping, key, ABSENT))

    def member(self, container: Any, index: Any) -> Any:
        if type(container) in (list, tuple) and type(index) is int:
            return self.note(self.whole(container)[index])
        if type(container) in _DICTS and type(index) not in (str, int, bytes):
            return next(
                (self.note(container[k]) for k in self.whole(container) if k is index), ABSENT
            )
        return self.entry(container, index)

    def attribute(self, value: Any, name: str, is_generic: bool = False) -> Any:
        """`is_generic` goes round the class's own `__getattribute__`."""
        if isinstance(value, Method):
            parts = {"__func__": value.function, "__self__": value.owner}
            return parts[name] if name in parts else self._of_function(value.function, name)
        if isinstance(value, type):
            return self._of_class(value, name)
        kind = type(value)
        if id(value) not in self._places or not (
            is_generic or _in_class(kind, "__getattribute__") in _LOOKUPS
        ):
            raise Unsteady
        shared = _in_class(kind, name)
        if name == "__dict__" and isinstance(shared, _FIELDS):
            return self._instance_dict(value)
        if isinstance(shared, _FIELDS) and not isinstance(value, torch.Tensor):
            return self._field(value, name)
        if hasattr(type(shared), "__set__") or hasattr(type(shared), "__delete__"):
            raise Unsteady
        if kind is types.MethodType and shared is ABSENT:
            return self.attribute(self._field(value, "__func__"), name)
        own = self.entry(self._instance_dict(value), name) if kind.__dictoffset__ else ABSENT
        if own is not ABSENT:
            return own
        return self._missing(value, name) if shared is ABSENT else self._bound(shared, value, kind)

    def _of_function(self, function: Any, name: str) -> Any:
        if _in_class(types.MethodType, name) is not ABSENT:
            raise Unsteady
        return self.attribute(function, name)

    def _of_class(self, kind: type, name: str) -> Any:
        if _in_class(type(kind), "__getattribute__") is not vars(type)["__getattribute__"]:
            raise Unsteady
        above = _in_class(type(kind), name)
        if name == "__dict__":
            return _ClassDict(kind)
        if name == "__mro__":
            return self.note(kind.__mro__)
        shared = _in_class(kind, name)
        if hasattr(type(above), "__set__") or (
            shared is ABSENT and (above is not ABSENT or hasattr(type(kind), "__getattr__"))
        ):
            raise Unsteady
        return self._bound(shared, None, kind)

    def _bound(self, shared: Any, owner: Any, kind: type) -> Any:
        """What the attribute `shared` of a class gives for an instance, or for None."""
        self.note(shared)
        if type(shared) is types.FunctionType:
            return shared if owner is None else Method(shared, owner)
        if type(shared) in (staticmethod, classmethod):
            function = self._field(shared, "__func__")
            return function if type(shared) is staticmethod else Method(function, self.note(kind))
        if hasattr(type(shared), "__get__") and not (
            owner is None
            and type(shared) in (property, types.WrapperDescriptorType, types.MethodDescriptorType)
        ):
            raise Unsteady
        return shared

    def _missing(self, value: Any, name: str) -> Any:
        fallback = _in_class(type(value), "__getattr__")
        if fallback is torch.nn.Module.__getattr__:
            parts = (
                self.attribute(value, part) for part in ("_parameters", "_buffers", "_modules")
            )
            return next(
                (x for part in parts if (x := self.entry(part, name)) is not ABSENT), ABSENT
            )
        is_module = isinstance(value, types.ModuleType)
        if fallback is not ABSENT or (
            is_module and self.entry(self._instance_dict(value), "__getattr__") is not ABSENT
        ):
            raise Unsteady
        return ABSENT

    def _instance_dict(self, value: Any) -> Any:
        if self._is_new(value, "__dict__"):
            self._snapshot.note_instance_dict(value)
        return self.note(object.__getattribute__(value, "__dict__"))

    def _field(self, value: Any, name: str) -> Any:
        found = getattr(value, name, ABSENT)
        is_plain = _in_class(type(value), "__getattribute__") in _LOOKUPS
        if found is ABSENT or not is_plain or found is not getattr(value, name):
            raise Unsteady
        if self._is_new(value, name):
            self._snapshot.note_attribute(value, name)
        return self.note(found)

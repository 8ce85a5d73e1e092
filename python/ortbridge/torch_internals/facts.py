"""Dynamo's guards in a form that holds across processes.

Each guard becomes a *fact*: an expression, and a description of its value. If all facts hold in
another process, Dynamo would trace the same there. Dynamo also takes some things for fixed, and has
no guard for them: code, the standard library's state, and some lookups that found nothing. Those
change between processes, so the descriptions cover them.
"""

import builtins
import dataclasses
import enum
import hashlib
import inspect
import marshal
import os
import sys
import types
from typing import Any, NamedTuple

import torch

from ortbridge.torch_internals import TORCH_FOLDER
from ortbridge.torch_internals.fingerprints import Fingerprints, Unprovable, is_plain

# `tracing_state` describes what most of these guard, and the last comes as conditions.
_WITHOUT_SOURCE = {
    *("GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "GLOBAL_STATE", "TORCH_FUNCTION_STATE"),
    *("DEFAULT_DEVICE", "AUTOGRAD_SAVED_TENSORS_HOOKS", "DUAL_LEVEL", "FUNCTORCH_STACK_MATCH"),
    "SHAPE_ENV",
}
# A fact's expression and the method of `_Measures` that describes it, with the guards it serves.
_FACTS = {
    ("{0}", "value"): (
        "CONSTANT_MATCH EQUALS_MATCH BOOL_MATCH NONE_MATCH ID_MATCH CLASS_MATCH MODULE_MATCH "
        "FUNCTION_MATCH CLOSURE_MATCH BUILTIN_MATCH DICT_VERSION"
    ),
    ("{0}", "instance"): "TYPE_MATCH",
    ("{0}", "tensor"): "TENSOR_MATCH",
    ("{0}", "length"): "SEQUENCE_LENGTH EMPTY_NN_MODULE_HOOKS_DICT",
    ("{0}", "keys"): "DICT_KEYS_MATCH MAPPING_KEYS_CHECK",
    ("dict.__contains__({0}, {key!r})", "value"): "DICT_CONTAINS DICT_NOT_CONTAINS",
    ("{key!r} in {0}", "value"): "SET_CONTAINS SET_NOT_CONTAINS",
    ("{0} is None", "value"): "NOT_NONE_MATCH",
    ("hasattr({0}, {attr!r})", "value"): "HASATTR",
    ("{attr!r} in {0}.__dict__", "value"): "NOT_PRESENT_IN_GENERIC_DICT",
    ("{0} is {source_b.name}", "value"): "DUPLICATE_INPUT",
}
_FACT_OF = {kind: fact for fact, kinds in _FACTS.items() for kind in kinds.split()}
_MARKS = tuple(
    f"_dynamo_{kind}_indices"
    for kind in ("dynamic", "weak_dynamic", "unbacked", "strict_unbacked", "static")
)
_ARGUMENTS = ("L['args']", "L['kwargs']")
_STANDARD_FOLDER = os.path.dirname(inspect.__file__) + os.sep
# Parts of the standard library whose answers follow from their arguments.
_STATELESS = {
    *("_collections_abc", "abc", "bisect", "collections", "contextlib", "copy", "copyreg"),
    *("dataclasses", "enum", "functools", "heapq", "inspect", "keyword", "numbers", "operator"),
    *("types", "typing"),
}


class Fact(NamedTuple):
    expression: str
    measure: str = "value"
    detail: Any = None


def keywords(guard: Any) -> dict[str, Any]:
    """What it takes to make the guard again, beside its source and its kind."""
    if getattr(guard.create_fn, "args", ()):
        raise Unprovable(f"a guard of the kind {guard.create_fn_name()} has arguments")
    given = getattr(guard.create_fn, "keywords", {})
    return {} if guard.create_fn_name() == "TENSOR_MATCH" else dict(given)


def wanted(guards: list[Any], conditions: list[str], layouts: dict[Any, Any]) -> list[Fact]:
    found = (_fact(g, layouts) for g in guards if g.create_fn_name() not in _WITHOUT_SOURCE)
    # Sizes are what most often differs, so they are looked at first.
    in_order = sorted(dict.fromkeys(found), key=lambda f: not f.expression.startswith(_ARGUMENTS))
    return [*map(Fact, conditions), *in_order]


def _fact(guard: Any, layouts: dict[Any, Any]) -> Fact:
    from torch._dynamo.guards import match_on_id_for_tensor

    kind, given = guard.create_fn_name(), keywords(guard)
    key = given.get("key")
    is_address = isinstance(key, int) and key >= 1 << 20
    if kind not in _FACT_OF or not is_plain(key) or is_address:
        raise Unprovable(f"Dynamo guards {guard.name} by {kind}")
    expression, measure = _FACT_OF[kind]
    if measure != "tensor":
        return Fact(expression.format(guard.name, **given), measure)
    if match_on_id_for_tensor(guard):
        raise Unprovable(f"Dynamo guards the address of {guard.name}")
    layout = layouts[guard.originating_source]
    detail = tuple(layout["size"]), tuple(layout["stride"]), guard.name.startswith(_ARGUMENTS)
    return Fact(guard.name, measure, detail)


@dataclasses.dataclass(frozen=True)
class Facts:
    # The code of one list with all the expressions.
    expressions: bytes
    # For each, its measure, its detail and its description.
    described: list[tuple[str, Any, str]]
    # The names that the traced code may have looked for in vain: in objects, and in modules.
    words: tuple[frozenset[str], frozenset[str]]
    # The same for two frames that serve the same calls.
    digest: str

    @classmethod
    def of(cls, facts: list[Fact], traced: list[types.CodeType], frame: Any) -> "Facts":
        """`traced` is all the code that Dynamo ran through."""
        standard = set(filter(None, map(_standard_module, traced)))
        if stateful := standard - _STATELESS - {"os"}:
            raise Unprovable(f"it may read the state of the module {stateful.pop()}")
        if "os" in standard:
            facts = [*facts, Fact("sorted(__load_module('os').environ.items())")]
        text = ", ".join(f"({fact.expression})" for fact in facts)
        code, words = compile(f"[{text}]", "<facts>", "eval"), _words(traced)
        measures, values = _Measures(words), _evaluate(code, frame, frame.f_globals)
        described = [
            (measure, detail, getattr(measures, measure)(value, detail))
            for (_, measure, detail), value in zip(facts, values, strict=True)
        ]
        for each in set(traced) - measures.prints.codes - {frame.f_code}:
            if not (_standard_module(each) or each.co_filename.startswith(TORCH_FOLDER)):
                raise Unprovable(f"no guard leads to {each.co_name} in {each.co_filename}")
        digest = hashlib.sha256(repr((text, described)).encode()).hexdigest()
        return cls(marshal.dumps(code), described, words, digest)

    def hold(self, frame: Any, names: dict[str, Any]) -> bool:
        """`names` stand for the frame's globals."""
        measures = _Measures(self.words)
        values = _evaluate(marshal.loads(self.expressions), frame, names)
        return all(
            getattr(measures, measure)(value, detail) == description
            for (measure, detail, description), value in zip(self.described, values, strict=True)
        )


def _evaluate(expressions: types.CodeType, frame: Any, names: dict[str, Any]) -> list[Any]:
    from torch._dynamo.guards import _get_closure_vars
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    scope = {"L": dict(frame.f_locals), "G": names, **SYMPY_INTERP, **_get_closure_vars()}
    with torch._C.DisableTorchFunction():
        return eval(expressions, scope)


def _standard_module(code: types.CodeType) -> str:
    path = code.co_filename
    if path.startswith("<frozen "):
        return path[len("<frozen ") : -1]
    if path.startswith(_STANDARD_FOLDER) and "-packages" not in path:
        return path.removeprefix(_STANDARD_FOLDER).partition(os.sep)[0].removesuffix(".py")
    return ""


def _words(traced: list[types.CodeType]) -> tuple[frozenset[str], frozenset[str]]:
    """A script's globals come and go, so of modules only what code can do without is asked."""
    codes = set(traced)
    texts = {text for code in codes for text in code.co_consts if isinstance(text, str)}
    texts = set(filter(str.isidentifier, texts))
    names = {name for code in codes for name in code.co_names}
    caught = {name for code in codes if code.co_exceptiontable for name in code.co_names}
    return frozenset(texts | names), frozenset(texts | caught | (names & vars(builtins).keys()))


class _Measures:
    """Describes the value of a fact's expression. Only a tensor's takes a detail."""

    def __init__(self, words: tuple[frozenset[str], frozenset[str]]) -> None:
        self.prints = Fingerprints()
        self._in_objects, self._in_modules = words
        self._storages: dict[int, int] = {}

    def value(self, value: object, _: None) -> str:
        has_attributes = isinstance(value, types.ModuleType | types.FunctionType)
        return self.prints.of(value) + (self._present(value) if has_attributes else "")

    def instance(self, value: Any, _: None) -> str:
        kind = type(value)
        if issubclass(kind, dict) and value is not sys.modules:
            return self.keys(value, None)
        if kind.__module__ == "inspect":  # Dynamo guards nothing in a signature.
            return repr(value)
        return self.prints.of(kind) + self._present(value)

    def length(self, value: Any, _: None) -> str:
        size = dict.__len__(value) if isinstance(value, dict) else len(value)
        return f"{size} in {self.prints.of(type(value))}"

    def keys(self, value: Any, _: None) -> str:
        """A key that is looked up, and is no plain value, has a guard of its own."""
        keys = dict.keys(value) if isinstance(value, dict) else value.keys()
        names = [key if is_plain(key) else self._label(key) for key in keys]
        return self.prints.of((type(value), names))

    def tensor(self, value: torch.Tensor, detail: Any) -> str:
        sizes, strides, is_argument = detail
        if value.ndim != len(sizes):
            return "of another rank"
        layout = zip((*value.shape, *value.stride()), (*sizes, *strides), strict=True)
        storage = self._storages.setdefault(value.untyped_storage()._cdata, len(self._storages))
        # Dynamo itself marks the tensors of modules, as it traces.
        place = getattr(value, "_dynamo_static_input_type", None)
        marks = [sorted(getattr(value, name, ())) for name in _MARKS]
        return str(
            (
                (self.prints.of(type(value)), value.dtype, value.device, value.requires_grad),
                [number for number, fixed in layout if fixed is not None],
                (value.storage_offset() if None not in sizes else None, storage),
                (torch._C._dispatch_keys(value).raw_repr(), marks),
                place if is_argument or place == "guarded" else None,
            )
        )

    def _label(self, key: object) -> str:
        if isinstance(key, enum.Enum):
            return self.prints.of(key)
        is_named = isinstance(key, type | types.FunctionType | types.BuiltinFunctionType)
        return self.prints.name_of(key if is_named else type(key))

    def _present(self, value: object) -> str:
        """Which of the words it has as attributes of its own."""
        try:
            own = object.__getattribute__(value, "__dict__")
        except AttributeError:
            return ""
        if not isinstance(value, types.ModuleType):
            return str(sorted(self._in_objects.intersection(own)))
        # A package gets its parts as attributes whenever anything imports them.
        found = self._in_modules.intersection(own)
        return str(sorted(name for name in found if not isinstance(own[name], types.ModuleType)))

"""The one line that moves a training script onto ONNX Runtime."""

import copy
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import MemberDescriptorType, MethodType
from typing import Any

import torch
from torch import nn

from ortbridge.backend import old_quantization
from ortbridge.backend.compiled_forward import CompiledForward
from ortbridge.capture.weights import check_kept_names
from ortbridge.generation import Generation
from ortbridge.options import Options
from ortbridge.torch_internals import has_been_compiled, is_traced, make_parametrizable


class ORTModule(nn.Module):
    """`ORTModule(module, **options)` is `module`, with its passes run by ONNX Runtime.

    The result is an instance of a subclass of the module's class, and shares the module's
    attributes, so that whatever inspects a model finds the model. `.module` is the original.
    `dynamic` is as in `torch.compile`.
    """

    _ortbridge: "_State"

    def __init_subclass__(cls, **more: Any) -> None:
        if "_ortbridge" in vars(cls):
            return  # A wrapper's class is no new kind of model, for a registry to take note of.
        if ORTModule in cls.__bases__:
            raise TypeError(
                "ortbridge: ORTModule cannot be subclassed. Subclass the model, and wrap that."
            )
        super().__init_subclass__(**more)

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        if cls is not ORTModule:
            # Models build more of their own kind, as a slice of a Sequential does.
            return cls.__bases__[-1](*args, **kwargs)
        module = _original(args[0] if args else kwargs.get("module"))
        return object.__new__(_wrapper_class(type(module)))

    def __init__(self, module: nn.Module, *, dynamic: bool | None = None, **options: Any) -> None:
        parsed = Options.parse(options)
        if not isinstance(dynamic, bool | None):
            raise TypeError(f"ortbridge: dynamic must be True, False or None, not {dynamic!r}.")
        if dynamic is not None:
            options["dynamic"] = dynamic
        module = _original(module)
        check_kept_names(parsed, module)
        object.__setattr__(self, "__dict__", module.__dict__)
        object.__setattr__(self, "_ortbridge", _State(module, options))

    @property
    def module(self) -> Any:
        # The model's own attribute of that name comes first, since its methods will look for it.
        return self._modules.get("module", vars(self).get("module", self._ortbridge.module))

    def __copy__(self) -> "ORTModule":
        return ORTModule(copy.copy(self._ortbridge.module), **self._ortbridge.options)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _rebuild, (self._ortbridge.module, self._ortbridge.options)


def _rebuild(module: nn.Module, options: dict[str, Any]) -> ORTModule:
    return ORTModule(module, **options)


def _deep_copy(wrapper: ORTModule, memo: dict[int, Any]) -> ORTModule:
    """The model and a replaced `forward` may refer to the wrapper, so its copy is made first."""
    state = wrapper._ortbridge
    twin = memo[id(wrapper)] = object.__new__(type(wrapper))
    ORTModule.__init__(twin, copy.deepcopy(state.module, memo), **state.options)
    twin._ortbridge.replaced_forward = copy.deepcopy(state.replaced_forward, memo)
    return twin


def _original(module: object) -> nn.Module:
    if isinstance(module, ORTModule):
        return module._ortbridge.module
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"ortbridge: ORTModule takes a torch.nn.Module, not {type(module).__name__}. "
            'For a function, use torch.compile(function, backend="ortbridge").'
        )
    if isinstance(module, torch.jit.ScriptModule) or has_been_compiled(module):
        raise TypeError("ortbridge: ORTModule takes the plain module, not a compiled one.")
    if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
        raise TypeError("ortbridge: call a lazy module once, to fix its sizes, before wrapping it.")
    return module


class _State:
    """What belongs to a wrapper alone, and so stays out of the attributes that it shares."""

    def __init__(self, module: nn.Module, options: dict[str, Any]) -> None:
        self.module = module
        self.options = options
        self.compiled = CompiledForward(type(module).__name__, options)
        self.replaced_forward: Callable[..., Any] | None = None
        self.has_run = False
        self.generation = Generation(module, options)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.has_run:
            self.has_run = True
            self.compiled.advise(old_quantization.advice_for(self.module))
            for part in _parts_between_shards(self.module):
                compiled = CompiledForward(type(part).__name__, self.options)
                part.forward = _through(compiled, part.forward)
        return self.generation.forward(
            self.module, self.compiled, self.module.forward, args, kwargs
        )


def _through(compiled: CompiledForward, forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def compiled_forward(*args: Any, **kwargs: Any) -> Any:
        return compiled(forward, *args, **kwargs)

    return compiled_forward


def _is_sharded(module_class: type) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and issubclass(module_class, fsdp.FSDPModule)


def _parts_between_shards(module: nn.Module) -> Iterator[nn.Module]:
    """The largest parts of a model that hold no FSDP2 unit, if it has any below its root.

    Dynamo stops at each unit's hooks, and would not start again for PyTorch's own layers.
    """

    def holds_shards(parent: nn.Module) -> bool:
        return any(_is_sharded(type(inner)) for inner in parent.modules() if inner is not parent)

    def parts(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            if holds_shards(child) or isinstance(child, nn.ModuleList | nn.ModuleDict):
                yield from parts(child)
            elif not isinstance(child, ORTModule):
                yield child

    return parts(module) if holds_shards(module) else iter(())


class _Forward:
    """A wrapper's `forward`. Libraries replace it on instances; the original must not see that."""

    def __init__(self, original: Callable[..., Any]) -> None:
        @functools.wraps(original)
        def forward(self: ORTModule, /, *args: Any, **kwargs: Any) -> Any:
            return self._ortbridge.forward(*args, **kwargs)

        self.function = forward

    def __get__(self, wrapper: ORTModule | None, owner: type | None = None) -> Callable[..., Any]:
        if wrapper is None:
            return self.function
        if wrapper._ortbridge.replaced_forward is not None:
            return wrapper._ortbridge.replaced_forward
        if is_traced():  # The wrapper is part of a larger graph.
            return wrapper._ortbridge.module.forward
        return MethodType(self.function, wrapper)

    def __set__(self, wrapper: ORTModule, forward: Callable[..., Any] | None) -> None:
        wrapper._ortbridge.replaced_forward = forward

    def __delete__(self, wrapper: ORTModule) -> None:
        self.__set__(wrapper, None)


# By the identity of the model's class, which each of these keeps alive.
_wrapper_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


def _slot_of_original(name: str) -> property:
    """A slot is not in the `__dict__` that the two share."""
    return property(
        lambda wrapper: getattr(wrapper._ortbridge.module, name),
        lambda wrapper, value: setattr(wrapper._ortbridge.module, name, value),
        lambda wrapper: delattr(wrapper._ortbridge.module, name),
    )


def _is_for_parametrizations(kind: type) -> bool:
    return kind.__module__ == nn.utils.parametrize.__name__


def _shown_class(wrapper: ORTModule) -> type:
    """Parametrizations are properties of `__class__`, and the original must have them too."""
    state = (
        getattr(wrapper, "_ortbridge", None) if _is_for_parametrizations(type(wrapper)) else None
    )
    return type(state.module if state else wrapper)


def _change_class(wrapper: ORTModule, kind: Any) -> None:
    original = wrapper._ortbridge.module
    if not issubclass(kind, ORTModule):
        original.__class__ = kind
        kind = _wrapper_class(kind)
    elif _is_for_parametrizations(kind):
        make_parametrizable(original)
        kind = _wrapper_class(type(original))
    vars(object)["__class__"].__set__(wrapper, kind)


def _wrapper_class(base: Any) -> type:
    if known := _wrapper_classes.get(id(base)):
        return known
    # transformers reads a model's task from its class's name, and writes that name to checkpoints.
    namespace = {
        "__slots__": ("_ortbridge",),
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__class__": property(_shown_class, _change_class),
        "forward": _Forward(base.forward),
    }
    for owner in base.__mro__:
        slots = (name for name, x in vars(owner).items() if isinstance(x, MemberDescriptorType))
        namespace |= {name: _slot_of_original(name) for name in slots}
    if base.__call__ is not nn.Module.__call__:

        @functools.wraps(base.__call__)
        def call(self: ORTModule, /, *args: Any, **kwargs: Any) -> Any:
            # It may do arithmetic of its own, or never reach `forward`.
            return self._ortbridge.compiled(MethodType(base.__call__, self), *args, **kwargs)

        namespace["__call__"] = call
    if callable(getattr(base, "generate", None)):

        @functools.wraps(base.generate)
        def generate(self: ORTModule, /, *args: Any, **kwargs: Any) -> Any:
            return self._ortbridge.generation.generate(
                MethodType(base.generate, self), args, kwargs
            )

        namespace["generate"] = generate
    if _is_sharded(base):
        # FSDP keeps a unit's state in a dict whose key is the original.
        namespace["__hash__"] = lambda self: hash(self._ortbridge.module)
        namespace["__eq__"] = lambda self, other: other is self or other is self._ortbridge.module
    else:
        namespace["__deepcopy__"] = _deep_copy
    made = _wrapper_classes[id(base)] = type(base)(base.__name__, (ORTModule, base), namespace)
    return made

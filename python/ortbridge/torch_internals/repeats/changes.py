"""Whether all that a call could read is still as it was, while Dynamo traces a frame."""

import itertools
from typing import Any

import torch

# Tells which of Dynamo's objects are older than a call.
_clock = itertools.count()


def note_age(mutation_type: Any) -> None:
    mutation_type._ortbridge_made = next(_clock)


def _age_of(item: Any) -> int:
    return getattr(item.mutation_type, "_ortbridge_made", -1)


class Changes:
    def __init__(self) -> None:
        # The age of each container that has changed, and of each iterator that has moved.
        self.contents: list[int] = []
        self.iterators: list[int] = []
        # Each object, the name that was set, and what the frame had set that to before, or None.
        self.attributes: list[tuple[Any, str, Any]] = []

    def note_contents(self, item: Any) -> None:
        (self.iterators if "Iterator" in type(item).__name__ else self.contents).append(
            _age_of(item)
        )

    def note_attribute(self, effects: Any, item: Any, name: str) -> None:
        self.attributes.append((item, name, effects.store_attr_mutations.get(item, {}).get(name)))


class Moment:
    def __init__(self, changes: Changes, output: Any) -> None:
        self._changes, self._output, self._now = changes, output, next(_clock)
        self._contents, self._iterators = len(changes.contents), len(changes.iterators)
        self._attributes = len(changes.attributes)
        self._settings = torch._C._dynamo.guards.GlobalStateGuard()
        self._state = _other_state(output)

    def has_iterated(self) -> bool:
        """The loop over the layers moves an older iterator, but a layer must not."""
        return any(age < self._now for age in self._changes.iterators[self._iterators :])

    def is_unchanged(self) -> bool:
        """An attribute may have been set and put back, as a context manager does."""
        before = {
            (id(item), name): (item, name, old)
            for item, name, old in reversed(self._changes.attributes[self._attributes :])
            if _age_of(item) < self._now
        }
        stored = self._output.side_effects.store_attr_mutations
        return (
            all(age >= self._now for age in self._changes.contents[self._contents :])
            and all(
                _is_back(item, name, old, stored.get(item, {}).get(name))
                for item, name, old in before.values()
            )
            and self._settings.check()
            and _other_state(self._output) == self._state
        )


def _is_back(item: Any, name: str, old: Any, new: Any) -> bool:
    from torch._dynamo.variables import ConstantVariable

    if new is old or new is None:
        return new is old
    if type(new := new.unwrap()) is not ConstantVariable:
        return old is not None and new is old.unwrap()
    if old is None:
        own = getattr(getattr(item, "value", None), "__dict__", {}) if item.source else {}
        return name in own and repr(own[name]) == repr(new.value)
    return type(old.unwrap()) is ConstantVariable and repr(old.unwrap().value) == repr(new.value)


def _other_state(output: Any) -> tuple[Any, ...]:
    modes = output.root_tx.symbolic_torch_function_state
    return (
        (modes.torch_function_subclass_enabled, modes.torch_function_mode_enabled),
        [*map(id, modes.mode_stack)],
        torch._C._functorch.get_dynamic_layer_stack_depth(),
        torch.autograd.forward_ad._current_level,
        (len(output.random_calls), len(output.pregraph_bytecode), len(output.root_tx.debug_locals)),
        (len(output.side_effects.tensor_hooks), len(output.side_effects.save_for_backward)),
    )

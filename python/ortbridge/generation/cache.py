"""What a DynamicCache of transformers is while `generate` runs.

The object stays the same and changes its class, since the caller and `generate` both hold it.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from ortbridge.generation.store import Shape, Store
from ortbridge.ops.key_value_cache import APPEND, LOOK, Unserved

_PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


class FirstKeys(Unserved):
    """Ends a call that Dynamo does not trace, and tells what the model would have added."""

    def __init__(self, shape: Shape | None) -> None:
        super().__init__("Dynamo leaves its cache to PyTorch")
        self.shape = shape


def is_plain(cache: Any) -> bool:
    """Whether each layer holds the keys and values of the same tokens, and nothing else."""
    return (
        type(cache) is cache_utils.DynamicCache
        and not cache.offloading
        and all(
            type(x) in _PLAIN_LAYERS and not getattr(x, "record_past", False) for x in cache.layers
        )
        and len({layer.get_seq_length() for layer in cache.layers}) <= 1
    )


def shape_in(cache: Any) -> Shape | None:
    """Of a plain cache that is not empty, if all its layers have the same."""
    shapes = {Shape.of(layer.keys, layer.values) for layer in cache.layers}
    return shapes.pop() if len(shapes) == 1 else None


class InPlaceCache(cache_utils.DynamicCache):
    is_compileable = False
    is_croppable = True
    is_initialized = True
    offloading = False
    layer_class_to_replicate = None

    # The length plus one: Dynamo takes a size to be at least 1.
    following: int
    # How many tokens the running call adds.
    step: int
    # The slots that it has added to so far. None if that is not kept track of, as a layer that
    # changes an object cannot be traced once for all.
    added: tuple[int, ...] | None = None
    key_store: Tensor
    value_store: Tensor

    @classmethod
    def take_over(cls, cache: Any, store: Store) -> None:
        length, layers = cache.get_seq_length(), cache.layers
        for slot, layer in enumerate(layers if length else ()):
            # A sliding window has dropped its first tokens, which the mask hides.
            start = length - layer.keys.shape[2]
            for held, given in ((store.keys, layer.keys), (store.values, layer.values)):
                held[:, slot, :, :start] = 0
                held[:, slot, :, start:length] = given
        plain = dict(vars(cache))
        cache.__class__ = cls
        del vars(cache)["layers"]
        vars(cache).update(
            following=length + 1, step=0, layer_count=store.keys.shape[1], plain=plain
        )
        cache.use(store)
        for layer in layers:
            layer.keys = layer.values = None

    def use(self, store: Store) -> None:
        self.dtype = store.shape.dtype
        self.store, self.key_store, self.value_store = store, store.keys, store.values

    def give_back(self) -> None:
        """Makes it the DynamicCache that eager would have left."""
        contents = [(layer.keys, layer.values) for layer in self.layers] if self.length else []
        plain = self.plain
        self.__class__ = cache_utils.DynamicCache
        self.__dict__ = plain
        for layer in plain["layers"]:
            layer.is_initialized = False
            if layer.is_sliding:
                layer.cumulative_length = 0
        for slot, (keys, values) in enumerate(contents):
            self.update(keys, values, slot)

    @property
    def length(self) -> int:
        return self.following - 1

    # What a model calls. Dynamo traces these.

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        if not torch.compiler.is_dynamo_compiling():
            raise FirstKeys(Shape.of(key_states, value_states))
        for store, new in ((self.key_store, key_states), (self.value_store, value_states)):
            batch, _slots, heads, _capacity, width = store.shape
            for given, room in zip(
                (*new.shape, new.dtype), (batch, heads, self.step, width, self.dtype), strict=True
            ):
                if given != room:
                    raise Unserved("its layers' keys and values differ in shape")
        if self.added is not None:
            self.added = (*self.added, layer_idx)
        return (
            APPEND(self.key_store, layer_idx, self.length, key_states),
            APPEND(self.value_store, layer_idx, self.length, value_states),
        )

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if self.added is not None and layer_idx in self.added:
            return self.length + self.step
        return self.length_before(layer_idx)

    def length_before(self, slot: int) -> int:
        """Of a slot that the running call has not added to, which the backend checks."""
        if torch.compiler.is_dynamo_compiling():
            LOOK(self.key_store, slot)
        return self.length

    def get_mask_sizes(self, query_length: Any, layer_idx: int) -> tuple[int, int]:
        count = query_length.shape[0] if isinstance(query_length, Tensor) else query_length
        return self.get_seq_length(layer_idx) + count, 0

    def __len__(self) -> int:
        return self.layer_count

    @property
    def layers(self) -> "_Layers":
        return _Layers(self)

    @property
    def is_sliding(self) -> list[bool]:
        """A window's layer keeps all its tokens here, and the mask hides the early ones."""
        return [False] * self.layer_count

    is_linear = is_dummy = is_sliding

    # What `generate` calls between two steps.

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if len(beam_idx) == self.store.batch:
            self.store.reorder(beam_idx.long(), self.length)
        else:
            self.batch_select_indices(beam_idx)

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0 or any(layer.is_sliding for layer in self.plain["layers"]):
            self.give_back()
            self.crop(tokens_to_remove)
        else:
            self.following = max(self.following + int(tokens_to_remove), 1)
            self.store.cut(self.length)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.give_back()
        self.batch_repeat_interleave(repeats)

    def batch_select_indices(self, indices: Tensor) -> None:
        self.give_back()
        self.batch_select_indices(indices)

    def activate_past_recording(self, **more: Any) -> None:
        self.give_back()
        self.activate_past_recording(**more)

    def reset(self) -> None:
        self.give_back()
        self.reset()


class _Layers:
    """Makes a layer when it is asked for, so that Dynamo has none to guard."""

    def __init__(self, cache: InPlaceCache) -> None:
        self._cache = cache

    def __len__(self) -> int:
        return self._cache.layer_count

    def __getitem__(self, slot: int) -> "_Layer":
        return _Layer(self._cache, range(len(self))[slot])

    def __iter__(self) -> Iterator["_Layer"]:
        return iter([_Layer(self._cache, slot) for slot in range(len(self))])


class _Layer(cache_utils.DynamicLayer):
    is_initialized = True

    def __init__(self, cache: InPlaceCache, slot: int) -> None:
        self._cache, self._slot = cache, slot

    def get_seq_length(self) -> int:
        return self._cache.get_seq_length(self._slot)

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        return self._cache.update(key_states, value_states, self._slot)

    @property
    def keys(self) -> Tensor:
        return self._filled(self._cache.key_store)

    @property
    def values(self) -> Tensor:
        return self._filled(self._cache.value_store)

    def _filled(self, store: Tensor) -> Tensor:
        return (
            store[:, self._slot]
            .narrow(2, 0, self._cache.length_before(self._slot))
            .to(self._cache.dtype)
        )

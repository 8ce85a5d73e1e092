"""The calls of a model's `forward` that `generate` makes, with the cache written in place."""

import functools
import inspect
import logging
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import cache_utils

from ortbridge.backend.compiled_forward import CompiledForward, LeftToPyTorch
from ortbridge.generation.cache import FirstKeys, InPlaceCache, is_plain, shape_in
from ortbridge.generation.store import Shape, Store
from ortbridge.ops.key_value_cache import Unserved
from ortbridge.torch_internals import is_error_of_tracing
from ortbridge.torch_internals.argument_sizes import FreeSizes
from ortbridge.torch_internals.repeats.copies import LAYER_INDEX

_TOKENS = ("decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds")
_MASK = "attention_mask"
_UNSERVED = (Unserved, LeftToPyTorch, AttributeError, NotImplementedError)

log = logging.getLogger("ortbridge")


def _free_sizes(kwargs: Mapping[str, Any], shares_layers: bool) -> FreeSizes:
    """One graph serves all prompts, and one all single tokens, whatever the batch."""
    step = _tokens_in(kwargs).shape[1]
    names = "|".join(name for name, x in kwargs.items() if isinstance(x, torch.Tensor | Mapping))
    numbers = "following|step" if step > 1 else "following"
    return FreeSizes(
        sources=(
            rf"L\['kwargs'\]\['({names})'\].*",
            rf"L\['kwargs'\].*\.({numbers})$",
            *([f"{LAYER_INDEX}$"] if shares_layers else []),
        ),
        from_one=rf"L\['kwargs'\](.*\.size\(\)\[0\]|.*\.following|\['{_MASK}'\]\.size\(\)\[1\])",
    )


def _tokens_in(kwargs: Mapping[str, Any]) -> Any:
    return next((x for name in _TOKENS if (x := kwargs.get(name)) is not None), None)


class Steps:
    """For one module. It learns the shape of the cache at its first call."""

    def __init__(self, module: torch.nn.Module, options: dict[str, Any]) -> None:
        self._name = type(module).__name__
        # The ways that are left to try, with whether each traces one layer for all. Beside an
        # encoder, a layer looks up the other cache by its index, which prevents that.
        has_encoder = getattr(getattr(module, "config", None), "is_encoder_decoder", False)
        self._ways = [
            (
                CompiledForward(
                    self._name, options, functools.partial(_free_sizes, shares_layers=way)
                ),
                way,
            )
            for way in ((False,) if has_encoder else (True, False))
        ]
        self._takes_mask = _MASK in inspect.signature(module.forward).parameters
        self._shape: Shape | None = None
        self._kind: object = None

    def __call__(
        self, forward: Callable[..., Any], kwargs: dict[str, Any], taken: list[Any]
    ) -> Any:
        """None if the call has to go the usual way. `taken` notes the caches it takes over."""
        whole = next((x for x in kwargs.values() if isinstance(x, cache_utils.Cache)), None)
        tokens = _tokens_in(kwargs)
        if not self._ways or whole is None or tokens is None or not tokens.is_cpu:
            return None
        own, cross = whole, None
        if type(whole) is cache_utils.EncoderDecoderCache:
            own, cross = whole.self_attention_cache, whole.cross_attention_cache
        if type(own) is not InPlaceCache and not (is_plain(own) and own.layers):
            return None
        try:
            if type(own) is not InPlaceCache:
                self._take_over(own, cross, forward, kwargs, taken)
            if cross is not None and is_plain(cross) and cross.get_seq_length():
                _take_over_filled(cross, taken)
            return self._run(own, forward, kwargs, is_decoder_only=cross is None)
        except Exception as error:
            cause = getattr(error, "inner_exception", error)
            if not (isinstance(cause, _UNSERVED) or is_error_of_tracing(error)):
                raise
            self._ways.pop(0)
            for cache in (own, cross):
                if type(cache) is InPlaceCache:
                    cache.give_back()
            if not self._ways:
                log.info("The cache of %s is copied at each token, because %s.", self._name, cause)
        return self(forward, kwargs, taken)

    def _take_over(
        self, cache: Any, cross: Any, forward: Any, kwargs: dict[str, Any], taken: list[Any]
    ) -> None:
        batch, count = _tokens_in(kwargs).shape[:2]
        length, layers = cache.get_seq_length(), len(cache.layers)
        if length:
            _take_over_filled(cache, taken)
            return
        taken.append(weakref.ref(cache))
        # The model's dtype may have changed since the last time, and autocast changes it too.
        kind = forward.__self__.dtype, torch.is_autocast_enabled("cpu")
        if self._shape is None or kind != self._kind:
            InPlaceCache.take_over(cache, Store(Shape(0, 0, 0, torch.float32), batch, layers, 0))
            self._shape, self._kind = _first_keys(forward, kwargs), kind
            cache.give_back()
        InPlaceCache.take_over(cache, Store(self._shape, batch, layers, count))

    def _run(
        self, cache: InPlaceCache, forward: Any, kwargs: dict[str, Any], is_decoder_only: bool
    ) -> Any:
        batch, count = _tokens_in(kwargs).shape[:2]
        total = cache.length + count
        if total > cache.store.capacity:
            cache.use(cache.store.with_room(cache.length, total))
        if is_decoder_only and self._takes_mask:
            # Without a mask, transformers takes short cuts that each need a graph of their own.
            mask = kwargs.pop(_MASK, None)
            kwargs[_MASK] = torch.ones(batch, total, dtype=torch.int64) if mask is None else mask
        compiled, shares_layers = self._ways[0]
        cache.step, cache.added = count, None if shares_layers else ()
        try:
            result = compiled(forward, **kwargs)
        finally:
            cache.added = None
        cache.following += count
        return result


def _take_over_filled(cache: Any, taken: list[Any]) -> None:
    if (shape := shape_in(cache)) is None:
        raise Unserved("its layers' keys and values differ in shape")
    taken.append(weakref.ref(cache))
    batch = cache.layers[0].keys.shape[0]
    InPlaceCache.take_over(cache, Store(shape, batch, len(cache.layers), cache.get_seq_length()))


def _first_keys(forward: Callable[..., Any], kwargs: dict[str, Any]) -> Shape:
    """Runs the model in PyTorch up to its first layer's keys."""
    try:
        forward(**kwargs)
    except FirstKeys as found:
        if found.shape:
            return found.shape
    raise Unserved("it holds no keys and values by heads")

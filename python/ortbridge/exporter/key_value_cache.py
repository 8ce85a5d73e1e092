"""Gives a model of transformers its cache as inputs and outputs, under Optimum's names."""

import inspect
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ortbridge import _core
from ortbridge.exporter import tracing
from ortbridge.torch_internals import exporting, uncompiled

_CACHE_ARGUMENTS = ("cache", "past_key_values")
_BATCH, _NEW, _PAST = "batch_size", "sequence_length", "past_sequence_length"
# An example's size must not be 0 or 1, nor another's, or tracing would fix it.
_ROWS, _TOKENS, _EARLIER = 2, 3, 4


def _cache_in(result: Any) -> Any:
    kind = sys.modules["transformers"].Cache
    values = (
        result.values() if isinstance(result, dict) else result if isinstance(result, tuple) else ()
    )
    return next((x for x in values if isinstance(x, kind)), None)


def _contents(cache: Any) -> list[Tensor]:
    return [x for layer in cache.layers for x in (layer.keys, layer.values)]


def _filled(contents: list[Tensor]) -> Any:
    """With no layer of a sliding window, so that the mask alone applies that."""
    cache = sys.modules["transformers"].DynamicCache()
    for layer, pair in enumerate(zip(contents[::2], contents[1::2], strict=True)):
        cache.update(*pair, layer)
    return cache


class WithCache(torch.nn.Module):
    """Takes `inputs`, and gives the model's first result and then the longer cache."""

    def __init__(self, model: Any, given: dict[str, Any], result: Any) -> None:
        super().__init__()
        self.model, self.training = model, model.training
        parameters = inspect.signature(model.forward).parameters
        self._argument = next(name for name in _CACHE_ARGUMENTS if name in parameters)
        self._fixed = {name: x for name, x in given.items() if not isinstance(x, Tensor)}
        self._fixed |= {"use_cache": True, "return_dict": True}
        # By its name in the file: each example, and the names of its free axes.
        self.inputs: dict[str, Tensor] = {}
        self.axes: list[dict[int, str]] = []
        self.outputs = [next(iter(result)) if isinstance(result, dict) else "logits"]
        cache = _cache_in(result)
        self._has_encoder = hasattr(cache, "cross_attention_cache")
        tokens = torch.zeros(_ROWS, _TOKENS, dtype=torch.int64)
        if self._has_encoder:
            self._add_encoder_inputs(given[model.main_input_name], cache.cross_attention_cache)
            self._add("decoder_input_ids", tokens, {1: f"decoder_{_NEW}"})
            self._add_cache(cache.self_attention_cache, ".decoder", f"past_decoder_{_NEW}")
            self._add_cache(cache.cross_attention_cache, ".encoder", f"past_encoder_{_NEW}")
            return
        self._add("input_ids", tokens, {1: _NEW})
        self._add(
            "attention_mask",
            tokens.new_ones(_ROWS, _EARLIER + _TOKENS),
            {1: "total_sequence_length"},
        )
        if "position_ids" in parameters:
            self._add("position_ids", tokens, {1: _NEW})
        self._add_cache(cache, "", _PAST)

    def _add(self, name: str, example: Tensor, axes: dict[int, str]) -> None:
        self.inputs[name] = example
        self.axes.append({0: _BATCH, **axes})

    def _add_encoder_inputs(self, main: Tensor, cross: Any) -> None:
        """A text has any length. Other inputs keep the example's, as Whisper's must."""
        name, is_text = self.model.main_input_name, not main.is_floating_point()
        self._encoded = None if is_text else cross.get_seq_length()
        if not is_text:
            self._add(name, main.new_zeros(_ROWS, *main.shape[1:]), {})
            return
        for each in (name, "attention_mask"):
            self._add(each, main.new_ones(_ROWS, _EARLIER + 1), {1: f"encoder_{_NEW}"})

    def _add_cache(self, cache: Any, part: str, length: str) -> None:
        for place, x in enumerate(_contents(cache)):
            name = f"{place // 2}{part}.{('key', 'value')[place % 2]}"
            self._add(
                f"past_key_values.{name}",
                x.new_zeros(_ROWS, x.shape[1], _EARLIER, x.shape[3]),
                {2: length},
            )
            self.outputs.append(f"present.{name}")

    def trace(self, target: _core.Target) -> tracing.Traced:
        examples = tuple(self.inputs.values())
        traced = tracing.trace(self, (examples,), {}, (tuple(self.axes),), target)
        names = iter(self.inputs)
        traced.input_names = [n if n in traced.weights else next(names) for n in traced.input_names]
        traced.output_names = self.outputs
        return traced

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        sizes: dict[str, Any] = {}
        for x, axes in zip(inputs, self.axes, strict=True):
            for axis, name in axes.items():
                exporting.assume(x.shape[axis] == sizes.setdefault(name, x.shape[axis]))
        named = {name: x for name, x in zip(self.inputs, inputs, strict=True) if "." not in name}
        past = list(inputs[len(named) :])
        if not self._has_encoder:
            # This tells tracing how long the mask is.
            places = torch.arange(past[0].shape[2] + named["input_ids"].shape[1])
            named["attention_mask"] = named["attention_mask"].index_select(1, places)
            result = self.model(**named, **self._fixed, **{self._argument: _filled(past)})
            return result[0], *_contents(_cache_in(result))
        own, cross = past[: len(past) // 2], self._cross_attention(named, past[len(past) // 2 :])
        cache = sys.modules["transformers"].EncoderDecoderCache(_filled(own), _filled(cross))
        # With their keys at hand, the layers ask only for the shape of the encoder's result.
        batch, _, length, _ = cross[0].shape
        unread = cross[0].new_zeros(batch, length, self.model.config.hidden_size)
        del named[self.model.main_input_name]
        result = self.model(
            **named, **self._fixed, encoder_outputs=(unread,), **{self._argument: cache}
        )
        return result[0], *_contents(cache.self_attention_cache), *cross

    def _cross_attention(self, named: dict[str, Tensor], past: list[Tensor]) -> list[Tensor]:
        """The encoder runs only while its part of the cache is empty."""
        weights = dict(self.model.named_parameters()) | dict(self.model.named_buffers())

        def laid_out(contents: Iterable[Tensor], main: Tensor) -> tuple[Tensor, ...]:
            """Both sides must give the same sizes and strides, in the same terms."""
            batch, length = main.shape[0], self._encoded or main.shape[1]
            places = torch.arange(length)
            return tuple(
                x.new_empty(batch, x.shape[1], length, x.shape[3]).copy_(x.index_select(2, places))
                for x in contents
            )

        def encode(*operands: Tensor) -> tuple[Tensor, ...]:
            arguments = dict(zip(named, operands, strict=False)) | self._fixed
            state = dict(zip(weights, operands[len(named) + len(past) :], strict=True))
            result = torch.func.functional_call(self.model, state, (), arguments)
            return laid_out(_contents(_cache_in(result).cross_attention_cache), operands[0])

        def keep(*operands: Tensor) -> tuple[Tensor, ...]:
            return laid_out(operands[len(named) :][: len(past)], operands[0])

        operands = (*named.values(), *past, *weights.values())
        is_empty = torch.scalar_tensor(past[0].shape[2], dtype=torch.int64) == 0
        return list(exporting.cond(is_empty, encode, keep, operands))


def with_cache(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> WithCache | None:
    """None unless the model returns a cache of keys and values, and is given tokens alone."""
    model = uncompiled(model)
    transformers = sys.modules.get("transformers")
    if not (transformers and isinstance(model, transformers.PreTrainedModel)):
        return None
    signature = inspect.signature(model.forward)
    given = dict(zip(signature.parameters, args, strict=False)) | kwargs
    given = {name: x for name, x in given.items() if x is not None}
    known = {model.main_input_name, "attention_mask", "position_ids", "decoder_input_ids"}
    if (
        not given.get("use_cache", getattr(model.config, "use_cache", False))
        or signature.parameters.keys().isdisjoint(_CACHE_ARGUMENTS)
        or model.main_input_name not in given
        or any(
            name not in known and not isinstance(x, int | float | str) for name, x in given.items()
        )
    ):
        return None
    if model.config.is_encoder_decoder:
        batch = len(given[model.main_input_name])
        given.setdefault("decoder_input_ids", torch.zeros(batch, 1, dtype=torch.int64))
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        result = model(**given | {"return_dict": True})
    cache = _cache_in(result)
    parts = [getattr(cache, f"{side}_attention_cache", cache) for side in ("self", "cross")]
    kinds = {type(layer).__name__ for part in parts for layer in getattr(part, "layers", [None])}
    is_plain = kinds <= {"DynamicLayer", "DynamicSlidingWindowLayer"}
    return (
        WithCache(model, given, result) if is_plain and all(len(part) for part in parts) else None
    )

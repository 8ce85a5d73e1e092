"""Which inputs of a graph the option `quantize` may change."""

import dataclasses
import fnmatch
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from ortbridge import _core, torch_internals
from ortbridge.capture import names
from ortbridge.observers import Layer
from ortbridge.options import Options

NEEDS_GRADIENT = "it needs a gradient, and freeze=True is not in effect"


@dataclasses.dataclass(frozen=True)
class Weight:
    # Its own name first, and then those of the modules that use it, as a tied one has several.
    names: tuple[str, ...]
    identity: int
    is_parameter: bool
    needs_gradient: bool

    @classmethod
    def of(cls, tensor: torch.Tensor, known_as: Iterable[str]) -> "Weight":
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        return cls(tuple(dict.fromkeys(known_as)), id(tensor), is_parameter, tensor.requires_grad)

    def obstacle(self, options: Options, is_frozen: bool) -> str:
        """Why it must stay as it is, or ""."""
        if not self.is_parameter:
            return "it is no parameter"
        if any(is_named(p, self.names) for p in options.keep_precision):
            return "keep_precision names it"
        return NEEDS_GRADIENT if self.needs_gradient and not is_frozen else ""


def is_named(pattern: str, known: Iterable[str]) -> bool:
    """Whether the pattern fits some of a name's parts, which follow each other."""
    return any(fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*") for name in known)


def check_kept_names(options: Options, model: object, known: Sequence[str] | None = None) -> None:
    """`known` are the names of the model's weights, by default those of a module's parameters."""
    if known is None and isinstance(model, torch.nn.Module):
        known = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    for pattern in options.keep_precision:
        if not is_named(pattern, known or ()):
            raise ValueError(
                f"ortbridge: keep_precision has {pattern!r}, which names no layer of "
                f"{type(model).__name__}. Write it as in model.named_modules()."
            )


def of_captured(graph: torch.fx.Graph, examples: Sequence[Any]) -> dict[int, Weight]:
    """By their place among the inputs of Dynamo's graph."""
    found = {}
    for place, node in enumerate(graph.find_nodes(op="placeholder")):
        source = torch_internals.source_of(node)
        if isinstance(examples[place], torch.nn.Parameter) or "._buffers[" in source:
            known_as = [names.dotted(source) or node.name, *map(names.module_of, node.users)]
            found[place] = Weight.of(examples[place], known_as)
    return found


def of_traced(graph: torch.fx.Graph, captured: Mapping[int, Weight]) -> dict[str, Weight]:
    """By their name in a graph that AOTAutograd made of that one."""
    places = {n.name: torch_internals.captured_place(n) for n in graph.find_nodes(op="placeholder")}
    return {
        name: captured[place]
        for name, place in places.items()
        if place is not None and place in captured
    }


def request(
    options: Options, weights: Mapping[str, Weight], frozen: Collection[str]
) -> _core.Quantization:
    obstacles = {name: weight.obstacle(options, name in frozen) for name, weight in weights.items()}
    return _core.Quantization(options.quantize or "", obstacles)


def layers_of(outcomes: Iterable[_core.LayerOutcome], weights: Mapping[str, Weight]) -> list[Layer]:
    """One for each weight and outcome, however often it is used."""
    layers = (
        Layer(weight.names[0], each.elements, each.format or None, each.reason, weight.identity)
        for each in outcomes
        if (weight := weights.get(each.weight))
    )
    return list(dict.fromkeys(layers))

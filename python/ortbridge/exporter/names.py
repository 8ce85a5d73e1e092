"""What the outputs and the dynamic dimensions are called in an exported file."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.export import Dim

from ortbridge.torch_internals import pytree


def distinct(wanted: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """Adds a number to each name that is already in use."""
    used, names = set(taken), []
    for stem in wanted:
        name, number = stem, 0
        while name in used:
            number += 1
            name = f"{stem}_{number}"
        used.add(name)
        names.append(name)
    return names


def spelling(model: Any, kwargs: Mapping[str, Any]) -> Callable[[str], str]:
    """Gives an input's name the capitals of its parameter, which torch.export drops."""
    try:
        parameters = [*inspect.signature(getattr(model, "forward", model)).parameters, *kwargs]
    except ValueError:  # A function written in C.
        parameters = list(kwargs)

    def spelt(name: str) -> str:
        for parameter in sorted(parameters, key=len, reverse=True):
            alike = {other for other in parameters if other.lower() == parameter.lower()}
            if len(alike) == 1 and f"{name}_".startswith(f"{parameter.lower()}_"):
                return parameter + name[len(parameter) :]
        return name

    return spelt


def of_outputs(structure: Any) -> list[str]:
    """From each one's place in what the model returns: "logits", "output_0", or just "output"."""
    places = pytree.tree_unflatten(range(structure.num_leaves), structure)
    names = [f"output_{index}" for index in range(structure.num_leaves)]
    try:
        paths = pytree.tree_leaves_with_path(places)
    except ValueError:  # A class that was registered with no names for its fields.
        return names
    for path, index in paths:
        keys = [str(key).strip("[].'") for key in path]
        names[index] = "_".join(keys if keys and not keys[0].isdigit() else ["output", *keys])
    return names


def without_names(shapes: Any, also_dims: bool = False) -> Any:
    """`dynamic_shapes` with `Dim.DYNAMIC` for each dimension that is a string, or also a `Dim`."""

    def replace(size: Any) -> Any:
        return Dim.DYNAMIC if isinstance(size, str) or (also_dims and _name_of(size)) else size

    if isinstance(shapes, dict | list | tuple):
        return pytree.tree_map(replace, shapes)
    return shapes


def _name_of(size: Any) -> str:
    return size if isinstance(size, str) else getattr(size, "__name__", "")


def of_dimensions(
    model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any
) -> dict[tuple[int, int], str]:
    """The names that `shapes` gives, by the `id` of an example tensor and an axis."""
    found: dict[tuple[int, int], str] = {}
    for tensor, axes in _axes_of_tensors(model, args, kwargs, shapes):
        for axis, size in axes.items() if isinstance(axes, Mapping) else enumerate(axes):
            found[id(tensor), axis] = _name_of(size)
    return found


def with_axes_from_the_start(
    model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any
) -> Any:
    """A copy of `shapes` with no negative axis, which torch.export would ignore."""
    if not isinstance(shapes, dict | list | tuple):
        return shapes
    shapes = pytree.tree_map(lambda size: size, shapes)
    for tensor, axes in _axes_of_tensors(model, args, kwargs, shapes):
        for axis in list(axes) if isinstance(axes, dict) else ():
            if isinstance(axis, int) and not -tensor.ndim <= axis < tensor.ndim:
                raise ValueError(
                    f"ortbridge: dynamic_shapes names the axis {axis} "
                    f"of a tensor of shape {list(tensor.shape)}."
                )
            if isinstance(axis, int) and axis < 0:
                axes[axis + tensor.ndim] = axes.pop(axis)
    return shapes


def _axes_of_tensors(
    model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any
) -> Iterator[tuple[torch.Tensor, Any]]:
    """Each example tensor, with the part of `shapes` that describes it."""

    def visit(value: Any, part: Any) -> Iterator[tuple[torch.Tensor, Any]]:
        if not isinstance(part, Mapping | list | tuple):
            return
        if isinstance(value, torch.Tensor):
            yield value, part
        elif isinstance(value, Mapping) and isinstance(part, Mapping):
            for key in value.keys() & part.keys():
                yield from visit(value[key], part[key])
        elif isinstance(value, Mapping | list | tuple) and not isinstance(part, Mapping):
            items = value.values() if isinstance(value, Mapping) else value
            for item, inner in zip(items, part, strict=False):
                yield from visit(item, inner)

    yield from visit(inspect.signature(model.forward).bind(*args, **kwargs).arguments, shapes)
    yield from visit(kwargs, shapes if isinstance(shapes, Mapping) else None)

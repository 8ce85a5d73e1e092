"""Dynamo's sources, or paths from the frame's variables, moved from one module to another."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch._guards import ChainedSource, Guard, Source


def bare(source: Any) -> Any:
    """Without the steps that only mark a module."""
    from torch._dynamo.source import NNModuleSource

    return bare(source.base) if isinstance(source, NNModuleSource) else source


def steps_to(source: Any) -> Iterator[Any]:
    while isinstance(source, ChainedSource):
        source = source.base
        yield source


class Move:
    def __init__(self, old: Any, new: Any) -> None:
        self._done: dict[Source, Source] = {old: new}

    def source(self, source: Any) -> Any:
        """The same object, if the path does not lead through the module."""
        if (known := self._done.get(source)) is not None:
            return source if known == source else known
        steps = {
            name: moved
            for name, step in vars(source).items()
            if isinstance(step, Source) and (moved := self.source(step)) is not step
        }
        made = self._done[source] = dataclasses.replace(source, **steps) if steps else source
        return made

    def guard(self, guard: Guard) -> Guard:
        create: Any = guard.create_fn
        if (other := getattr(create, "keywords", {}).get("source_b")) is not None:
            create = functools.partial(create.func, source_b=self.source(other))
        return Guard(self.source(guard.originating_source), create, user_stack=guard.user_stack)


def reader(sources: list[Any], module: Any, tx: Any) -> Any:
    """A function that gives the values of `sources`, with its argument in the place of `module`."""
    from torch._dynamo.guards import _get_closure_vars

    text = ", ".join(source.name.replace(module.name, "module") for source in sources)
    frame = tx.output.root_tx
    read = eval(
        f"lambda module: [{text}]",
        {"L": frame.f_locals, "G": frame.f_globals, **_get_closure_vars()},
    )

    def values(value: Any) -> list[Any]:
        with torch._C.DisableTorchFunction():
            return read(value)

    return values

"""Which sizes are free in the frame that calls a module."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch


class FreeSizes(NamedTuple):
    """Regular expressions for Dynamo's names."""

    # The tensors and integers that are free from the first call on.
    sources: tuple[str, ...]
    # Those of their sizes for which 1 is no special case.
    from_one: str


@contextlib.contextmanager
def only_arguments_vary(free: FreeSizes | None) -> Iterator[None]:
    """With `dynamic=True`, Dynamo would free each number in the model too, such as a head's size.

    That makes a slower graph, and traces it twice. Here those are freed only once they change.
    """
    from torch._dynamo import config

    if config.assume_static_by_default and not free:
        yield
        return
    sources = ",".join(free.sources) if free else r"L\['(kw)?args'\].*"
    with (
        config.patch(assume_static_by_default=True, automatic_dynamic_shapes=True),
        torch.compiler.config.patch(dynamic_sources=sources),  # type: ignore[attr-defined]
    ):
        yield


def mark_free(x: torch.Tensor, axes: tuple[int, ...]) -> None:
    """Frees these sizes of a tensor, in whichever graph gets it."""
    torch._dynamo.maybe_mark_dynamic(x, axes)

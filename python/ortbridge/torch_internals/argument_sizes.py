"""What `dynamic=True` frees in the frame that calls a module."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def only_arguments_vary() -> Iterator[None]:
    """Dynamo would free each number in the model too, such as a head's size or a norm's epsilon.

    That makes a slower graph, and traces it twice. Here those are freed only once they change.
    """
    from torch._dynamo import config

    if config.assume_static_by_default:
        yield
        return
    with (
        config.patch(assume_static_by_default=True, automatic_dynamic_shapes=True),
        torch.compiler.config.patch(dynamic_sources=r"L\['(kw)?args'\].*"),  # type: ignore[attr-defined]
    ):
        yield

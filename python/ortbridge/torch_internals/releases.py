"""What happens on a release of PyTorch whose internals nobody has checked."""

import functools
import warnings

import torch

OLDEST, NEWEST = (2, 10), (2, 14)
_TESTED = "ortbridge is tested with torch {}.{} to {}.{}".format(*OLDEST, *NEWEST)


@functools.cache
def warn_if_untested() -> None:
    release = tuple(int(part) for part in torch.__version__.split(".")[:2])
    if not OLDEST <= release <= NEWEST:
        warnings.warn(
            f"ortbridge: this is torch {torch.__version__}, and {_TESTED}. It relies on PyTorch's "
            "internals, so check your model with ortbridge.verify.",
            stacklevel=1,
        )


def rely_on(owner: object, *names: str) -> None:
    """Setting an internal attribute would succeed even if PyTorch no longer read it."""
    for name in names:
        if not hasattr(owner, name):
            where = getattr(owner, "__name__", type(owner).__name__)
            raise RuntimeError(
                f"ortbridge: torch {torch.__version__} has no {where}.{name}, which ortbridge "
                f"relies on. {_TESTED}: install one of those, or a later ortbridge."
            )

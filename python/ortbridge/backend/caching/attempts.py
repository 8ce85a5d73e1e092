"""The cache may fail to keep or to load anything. That is logged, and the graph is compiled."""

import contextlib
import logging
import warnings
from collections.abc import Iterator

from ortbridge.torch_internals.fingerprints import Unprovable

log = logging.getLogger("ortbridge.cache")


@contextlib.contextmanager
def attempt(failure: str) -> Iterator[None]:
    try:
        yield
    except Warning:
        raise  # The user has asked for warnings to be errors.
    except Exception as error:
        log.info("%s: %s.", failure, error, exc_info=not isinstance(error, Unprovable))


class Warnings:
    """Notes whether anything warns the user meanwhile, be it shown or not, and changes nothing.

    `catch_warnings` would hide them, also from other threads. This is a filter that never applies.
    """

    def __init__(self) -> None:
        self._heard: list[type] = []
        heard = self._heard

        class Listener(type):
            def __subclasscheck__(cls, category: type) -> bool:
                if issubclass(category, UserWarning | RuntimeWarning):
                    heard.append(category)
                return False

        self._filter = ("ignore", None, Listener("Listener", (Warning,), {}), None, 0)

    def __enter__(self) -> "Warnings":
        self._filters: list[object] = warnings.filters  # type: ignore[assignment]
        # Through the interface, so that a warning that was shown before is heard again.
        warnings.simplefilter("ignore", self._filter[2])  # type: ignore[arg-type]
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ValueError):
            self._filters.remove(self._filter)

    def require_none(self) -> None:
        if self._heard:
            raise Unprovable(f"it gave a {self._heard[0].__name__}, which each process must give")

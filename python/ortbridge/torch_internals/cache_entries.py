"""Frees what Dynamo has cached for a backend that nobody can call any more."""

import gc
import weakref
from collections.abc import Callable
from typing import Any

from ortbridge.torch_internals.releases import rely_on

# Graphs are cycles, and among PyTorch's many objects Python would leave hundreds uncollected.
_OWNERS_PER_COLLECTION = 4


class CacheEntries:
    """The entries made for `backend`, which last as long as `owner`."""

    _dropped = 0

    def __init__(self, owner: object, backend: Callable[..., Any]) -> None:
        from torch._dynamo import eval_frame, guards, utils

        rely_on(eval_frame, "cached_backends")
        rely_on(guards, "DeletedGuardManagerWrapper")
        rely_on(utils.CleanupManager, "_remove_id")
        self._backend = backend
        self._entries: list[tuple[weakref.ref[Any], weakref.ref[Any]]] = []
        weakref.finalize(owner, self._void).atexit = False

    def add(self, guarded_code: Any) -> None:
        made = weakref.ref(guarded_code.guard_manager), weakref.ref(guarded_code.code)
        self._entries.append(made)
        if CacheEntries._dropped >= _OWNERS_PER_COLLECTION:
            CacheEntries._dropped = 0
            gc.collect()

    def _void(self) -> None:
        """Dynamo does the same to an entry when an object that it guards dies."""
        from torch._dynamo import eval_frame, guards, utils

        eval_frame.cached_backends.pop(id(self._backend), None)
        CacheEntries._dropped += bool(self._entries)
        for manager, code in ((guard(), code()) for guard, code in self._entries):
            if manager is None or manager.cache_entry is None or manager.extra_state is None:
                continue
            void = guards.DeletedGuardManagerWrapper("its ORTModule was dropped")
            manager.extra_state.invalidate(manager.cache_entry, void)
            if code in utils.CleanupManager.instance:
                # This takes the code's graphs out of its module's globals.
                utils.CleanupManager.instance._remove_id(id(code))

"""The frames of one ORTModule. A hit skips Dynamo too, so nothing is traced."""

import contextlib
import gc
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ortbridge import disk_cache, torch_internals
from ortbridge.backend.caching import graphs, keys
from ortbridge.backend.caching.attempts import Warnings, attempt, log
from ortbridge.options import Options
from ortbridge.torch_internals import saved_frames, tracing_state
from ortbridge.torch_internals.fingerprints import Unprovable
from ortbridge.torch_internals.saved_frames import SavedFrame

# Each takes milliseconds to rule out, and edits to a model leave ever more of them.
_MOST_CANDIDATES = 64


class Frames:
    def __init__(self, name: str, options: dict[str, Any], budget: int) -> None:
        self._name = name
        self._options = options
        # Dynamo applies its limit only to a frame that it converts itself.
        self._budget = budget
        self._trace: saved_frames.Trace | None = None
        self._graph: str | None = None

    def note_graph(self, entry: str | None) -> None:
        """The backend has compiled a graph, which the cache holds under that name."""
        if self._trace:
            self._trace.note_output()
            self._graph = entry

    def convert(self, dynamo: Any, frame: Any, state: Any, trace: Callable[[], Any]) -> Any:
        """Loads the frame that calls the module, or has `trace` call Dynamo's callback for it."""
        options, key = Options.parse(self._options), None
        self._budget -= 1
        if self._budget >= 0 and keys.is_on(options) and saved_frames.is_convertible():
            with attempt(f"{self._name} will be traced in each process"):
                outline = _outline(frame.f_locals["forward"])
                key = keys.key(options, self._name, outline, tracing_state.folded_answers())
        if key is None:
            return trace()
        with torch_internals.tracing_lock():
            for name in disk_cache.variants(key)[:_MOST_CANDIDATES]:
                with attempt(f"A cached frame of {self._name} cannot be used"), _no_collections():
                    if result := self._load(name, options, frame, state):
                        return result
            return self._record(key, dynamo, frame, trace)

    def _load(self, name: str, options: Options, frame: Any, state: Any) -> Any:
        if not (content := disk_cache.read(name)):
            return None
        saved, graph_name = pickle.loads(content)
        if not saved.holds(frame) or not (graph := graphs.read(graph_name)):
            return None
        result = saved.restore(frame, state, graphs.load(graph_name, graph, options))
        disk_cache.mark_used(name)
        log.info("Loaded %s from the cache, with no tracing.", self._name)
        return result

    def _record(self, key: str, dynamo: Any, frame: Any, convert: Callable[[], Any]) -> Any:
        trace = self._trace = saved_frames.Trace()
        self._graph = None
        saved_frames.listen(dynamo, trace)
        try:
            with Warnings() as heard:
                result = convert()
        finally:
            saved_frames.listen(dynamo, None)
            self._trace = None
        with attempt(f"{self._name} will be traced in each process"):
            heard.require_none()
            if self._graph is None:
                raise Unprovable("it has no graph in the cache")
            saved = SavedFrame.of(trace, frame, result)
            name = f"{key}-{disk_cache.digest(saved.facts.digest)}.frame"
            disk_cache.write(name, pickle.dumps((saved, self._graph)))
        return result


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """Guards are many small objects, and a collection among PyTorch's takes as long as a load."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _outline(forward: Any) -> object:
    """Proves nothing, but keeps the entries of other models of this class out of the search."""
    model = getattr(forward, "__self__", None)
    if not isinstance(model, torch.nn.Module):
        return None
    return [(name, type(part).__name__) for name, part in model.named_modules()]

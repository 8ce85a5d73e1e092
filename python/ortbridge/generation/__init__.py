"""ORTModule's part in transformers' `generate`, which runs as it is."""

import contextlib
import contextvars
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ortbridge.backend.compiled_forward import CompiledForward
from ortbridge.options import Options
from ortbridge.runtime import providers
from ortbridge.torch_internals import is_traced, tracing_state

# Within a call of `generate`, weak references to the caches that it has taken over.
_taken: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("taken", default=None)


def _can_write_in_place(options: dict[str, Any]) -> bool:
    parsed = Options.parse({name: x for name, x in options.items() if name != "dynamic"})
    version = getattr(sys.modules.get("transformers"), "__version__", "")
    return (
        version.startswith("5.")
        and tracing_state.is_checked_release()
        and providers.operator_set(providers.choose(parsed.providers, torch.device("cpu")))
        == "native"
    )


class Generation:
    """For one ORTModule."""

    def __init__(self, model: Any, options: dict[str, Any]) -> None:
        self._model, self._options = model, options
        self._steps: dict[torch.nn.Module, Any] = {}
        self._parts: dict[torch.nn.Module, CompiledForward] = {}

    def generate(self, generate: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        taken: list[Any] = []
        outer = _taken.set(taken)
        try:
            with self._compiling_parts():
                return generate(*args, **kwargs)
        finally:
            _taken.reset(outer)
            # Most are gone by now, and so need no copy.
            for reference in taken:
                if give_back := getattr(reference(), "give_back", None):
                    give_back()

    def forward(
        self,
        module: torch.nn.Module,
        usual: CompiledForward,
        forward: Any,
        args: Any,
        kwargs: dict[str, Any],
    ) -> Any:
        """Calls the model or a part of it, within `generate` or not."""
        taken = _taken.get()
        if taken is not None and not args and not torch.is_grad_enabled() and not is_traced():
            if module not in self._steps:
                self._steps[module] = self._steps_for(module)
            steps = self._steps[module]
            if steps and (result := steps(forward, dict(kwargs), taken)) is not None:
                return result
        return usual(forward, *args, **kwargs)

    def _steps_for(self, module: torch.nn.Module) -> Any:
        if not _can_write_in_place(self._options):
            return None
        from ortbridge.generation.steps import Steps

        return Steps(module, self._options)

    @contextlib.contextmanager
    def _compiling_parts(self) -> Iterator[None]:
        """`generate` calls peft's inner model, and an encoder, without passing our `forward`."""
        model = self._model
        parts = [model.get_base_model()] if hasattr(type(model), "get_base_model") else []
        if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            parts.append(model.get_encoder())
        with contextlib.ExitStack() as undo:
            for part in parts:
                if hasattr(type(part), "_ortbridge") or "forward" in vars(part):
                    continue
                if part not in self._parts:
                    options = {"dynamic": True} | self._options
                    self._parts[part] = CompiledForward(type(part).__name__, options)
                part.forward = self._through(part, part.forward)
                undo.callback(vars(part).pop, "forward", None)
            yield

    def _through(self, part: torch.nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def compiled_forward(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return forward(*args, **kwargs)
            return self.forward(part, self._parts[part], forward, args, kwargs)

        return compiled_forward

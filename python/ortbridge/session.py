"""Runs any ONNX model on torch tensors."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ortbridge import _core
from ortbridge.options import Options
from ortbridge.runtime import engine, providers


@dataclass(frozen=True)
class Port:
    """An input or output of a model.

    `dtype` is None for a value that is no torch tensor. `shape` holds a number for each fixed
    size, and a name or None for each free one; it is None itself if the rank is free. `type`
    is ONNX's own spelling, such as "tensor(float)".
    """

    name: str
    dtype: torch.dtype | None
    shape: tuple[int | str | None, ...] | None
    description: str
    type: str = ""

    def __str__(self) -> str:
        if self.dtype is None:
            return f"{self.name}: {self.description}"
        sizes = ["..."] if self.shape is None else ["?" if s is None else s for s in self.shape]
        return f"{self.name}: {self.dtype}[{', '.join(map(str, sizes))}]"


class Session(_core.TensorSession):
    """An ONNX model, from a file or from bytes, that takes and returns torch tensors.

    `session(*tensors, **named)` returns a tuple in the model's output order, and
    `session.run(names, feeds)` a list, as `onnxruntime.InferenceSession.run` does.
    """

    def __init__(self, path_or_bytes: str | os.PathLike[str] | bytes, **options: Any) -> None:
        source = _source_of(path_or_bytes)
        parsed = Options.parse(options)
        if idle := [name for name in ("torch_ops", "dump_dir") if options.get(name)]:
            raise ValueError(
                f"ortbridge: a Session compiles nothing, so {idle[0]} does not apply. "
                "Its options are providers, threads and session_options."
            )
        engine.start(parsed.threads)
        on_cuda = _CudaModels(source, parsed)
        requested = on_cuda.requested()
        self._model = model = requested or _load(source, parsed, torch.device("cpu"))
        super().__init__(model, on_cuda)
        device = torch.device("cuda", torch.cuda.current_device()) if requested else "cpu"
        self._providers = [
            name for name, _ in providers.choose(parsed.providers, torch.device(device))
        ]
        self.inputs = tuple(map(_port_of, model.inputs))
        self.outputs = tuple(map(_port_of, model.outputs))

    def get_inputs(self) -> list[Port]:
        return list(self.inputs)

    def get_outputs(self) -> list[Port]:
        return list(self.outputs)

    def get_overridable_initializers(self) -> list[Port]:
        return [_port_of(port) for port in self._model.defaulted_inputs]

    def get_modelmeta(self) -> _core.Metadata:
        return self._model.metadata()

    def get_providers(self) -> list[str]:
        return list(dict.fromkeys([*self._providers, "CPUExecutionProvider"]))

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, ports)) for ports in (self.inputs, self.outputs))
        return f"Session({inputs}) -> ({outputs})"


class _CudaModels:
    """A session's model on each GPU that its inputs have come from."""

    def __init__(self, source: str | bytes, options: Options) -> None:
        self._source = source if providers.CUDA in providers.available() else b""
        self._options = options
        self._loaded: dict[int, tuple[_core.Model, torch.cuda.Stream]] = {}

    def requested(self) -> _core.Model | None:
        """The model on the current GPU, if `providers` asks for one."""
        if not (self._options.providers and torch.cuda.is_available()):
            return None
        device = torch.device("cuda", torch.cuda.current_device())
        return (
            None if providers.refusal(device, self._options.providers) else self(device.index, "")
        )

    def __call__(self, index: int, input_name: str) -> _core.Model:
        device = torch.device("cuda", index)
        if index not in self._loaded:
            if reason := providers.refusal(device, self._options.providers):
                raise ValueError(
                    f"ortbridge: input '{input_name}' must be on the cpu device, not on {device}, "
                    f"because {reason}."
                )
            model = _load(self._source, self._options, device)
            self._loaded[index] = model, torch.cuda.current_stream(device)
        model, stream = self._loaded[index]
        stream.wait_stream(torch.cuda.current_stream(device))
        return model


def _source_of(model: object) -> str | bytes:
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if not isinstance(model, str | os.PathLike):
        raise TypeError(
            f"ortbridge: Session takes the path or the bytes of an ONNX model, "
            f"not {type(model).__name__}"
        )
    path = Path(model)
    if path.is_dir():
        raise IsADirectoryError(f"ortbridge: expected an ONNX file, but '{path}' is a folder")
    if not path.exists():
        raise FileNotFoundError(f"ortbridge: expected an ONNX file, but '{path}' does not exist")
    return str(path)


def _load(source: str | bytes, options: Options, device: torch.device) -> _core.Model:
    settings = _core.SessionSettings()
    settings.providers = providers.choose(options.providers, device)
    settings.config = dict(options.session_options)
    settings.disabled_optimizers = engine.UNSOUND_OPTIMIZERS
    try:
        model = _core.Model(source, settings)
    except RuntimeError as error:
        # Weights lie beside the link in a hub's cache, and beside its target in an export.
        if isinstance(source, str) and os.path.islink(source):
            return _load(os.path.realpath(source), options, device)
        raise _load_error(source, str(error)) from None
    providers.warn_of_idle(model.idle_providers)
    return model


def _load_error(source: str | bytes, reason: str) -> Exception:
    """Tells a file that is no model from a model that ONNX Runtime cannot run."""
    name = f"'{source}'" if isinstance(source, str) else "the given model"
    # ONNX Runtime has no code for most of these, so test_engine_messages.py pins the text.
    # That quotes paths, which may hold any word.
    words = re.sub(r"\S*/\S*", "", reason.lower())
    signs = ("protobuf parsing failed", "have a graph", "no graph", "missing opset")
    if not any(sign in words for sign in signs):
        return RuntimeError(f"ortbridge: cannot load {name}: {reason}")
    if isinstance(source, str):
        with open(source, "rb") as file:
            start, size = file.read(16), os.path.getsize(source)
    else:
        start, size = source[:16], len(source)
    return ValueError(
        f"ortbridge: expected an ONNX model, but {name} is cut off or is something else "
        f"({size} bytes that start with {start!r}). ONNX Runtime says: {reason}"
    )


def _port_of(port: _core.Port) -> Port:
    shape = None
    if port.sizes is not None:
        named = zip(port.sizes, port.size_names, strict=True)
        shape = tuple(size if size >= 0 else name or None for size, name in named)
    return Port(
        port.name, getattr(torch, port.dtype_name, None), shape, port.description, port.type
    )

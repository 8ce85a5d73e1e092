"""Makes `torch.onnx.export` write ONNX Runtime's `com.microsoft` operators.

| PyTorch                           | `com.microsoft`    |
|-----------------------------------|--------------------|
| `grid_sample`                     | GridSample         |
| `inverse`, `linalg.inv`           | Inverse            |
| `gelu` with `approximate="none"`  | Gelu               |
| `triu`, `tril`                    | Trilu              |
| `onnxruntime::DynamicTimeWarping` | DynamicTimeWarping |
| `onnxruntime::UnfoldTensor`       | UnfoldTensor       |
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from ortbridge.contrib_ops import default_exporter, operators, torchscript_exporter

__all__ = ["register", "translation_table", "unregister"]

_lock = threading.Lock()
_registration: contextlib.ExitStack | None = None


def register() -> None:
    """Has both of `torch.onnx.export`'s exporters write contrib operators, at every opset.

    Also defines `torch.ops.onnxruntime.DynamicTimeWarping` and `UnfoldTensor`, unless they exist.
    A second call does nothing.
    """
    global _registration
    with _lock, contextlib.ExitStack() as undo:
        if _registration is None:
            operators.define()
            undo.enter_context(torchscript_exporter.registered())
            undo.enter_context(default_exporter.registered())
            _registration = undo.pop_all()


def unregister() -> None:
    """Puts both exporters back as `register` found them. The two torch operators stay defined."""
    global _registration
    with _lock:
        if _registration is not None:
            _registration.close()
            _registration = None


def translation_table() -> dict[Any, Callable[..., Any]]:
    """The same translations, for `torch.onnx.export(..., custom_translation_table=...)`.

    This changes no exporter. Like `register`, it defines the two torch operators.
    """
    with _lock:
        operators.define()
    return default_exporter.translation_table()

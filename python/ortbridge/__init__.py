"""PyTorch on stock ONNX Runtime, for inference and training."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ortbridge import contrib_ops as contrib_ops
    from ortbridge import optim as optim
    from ortbridge.capture.user_lowerings import lowering as lowering
    from ortbridge.capture.user_lowerings import onnx_node as onnx_node
    from ortbridge.exporter import export as export
    from ortbridge.module import ORTModule as ORTModule
    from ortbridge.runtime.engine import ops_library_path as ops_library_path
    from ortbridge.session import Session as Session
    from ortbridge.tools.diagnosis.explanation import explain as explain
    from ortbridge.tools.diagnosis.verification import verify as verify

# Where each public name lives. Nothing is imported until it is used.
_HOMES = {
    "ORTModule": "module",
    "Session": "session",
    "explain": "tools.diagnosis.explanation",
    "export": "exporter",
    "lowering": "capture.user_lowerings",
    "onnx_node": "capture.user_lowerings",
    "ops_library_path": "runtime.engine",
    "verify": "tools.diagnosis.verification",
}

_PACKAGES = ("contrib_ops", "optim")

__all__ = sorted([*_HOMES, *_PACKAGES])


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"ortbridge.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'ortbridge' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"ortbridge.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__

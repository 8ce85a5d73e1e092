"""Finds ONNX Runtime's library and starts the process's one engine."""

import contextlib
import importlib.util
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from ortbridge import _core, torch_internals
from ortbridge.runtime import collectives
from ortbridge.runtime.cores import usable_cores
from ortbridge.torch_internals.releases import warn_if_untested

OLDEST_ONNXRUNTIME = (1, 24)
# These give other values than the graph that they rewrite.
UNSOUND_OPTIMIZERS = ["Pad_Fusion", "DivMulFusion"]
# These lose digits that eager keeps. A model from elsewhere was made for them, and keeps them.
IMPRECISE_OPTIMIZERS = [
    "MatMulScaleFusion",
    "LayerNormFusion",
    "LayerNormFusionL1",
    "LayerNormFusionL2",
]

_pool_size = 0


def library_path() -> Path:
    """The C library inside the `onnxruntime` package.

    The package is not imported: its Python module is a second copy of ONNX Runtime.
    """
    spec = importlib.util.find_spec("onnxruntime")
    if spec is None or not spec.submodule_search_locations:
        raise ImportError(
            "ortbridge needs ONNX Runtime. Run `pip install onnxruntime`, "
            "or `pip install onnxruntime-gpu` for CUDA."
        )
    folder = Path(next(iter(spec.submodule_search_locations))) / "capi"
    # Two distributions, such as the CPU and the GPU one, may have left a library each.
    pattern = "libonnxruntime.*dylib" if sys.platform == "darwin" else "libonnxruntime.so*"
    library = max(folder.glob(pattern), key=_version_of, default=None)
    if library is None or () < _version_of(library) < OLDEST_ONNXRUNTIME:
        found = library.name if library else "no libonnxruntime"
        raise ImportError(
            f"ortbridge needs ONNX Runtime {'.'.join(map(str, OLDEST_ONNXRUNTIME))} or later, "
            f"but {folder} holds {found}. Run `pip install --upgrade onnxruntime`."
        )
    return library


def _version_of(library: Path) -> tuple[int, ...]:
    version = tuple(map(int, re.findall(r"\d+", library.name)))
    return version if len(version) > 1 else ()


def ops_library_path() -> str:
    """The library of our operators, for `SessionOptions.register_custom_ops_library`."""
    connect_torch()
    return str(Path(_core.__file__).with_name("libortbridge_ops.so"))


def connect_torch() -> None:
    _core.connect_torch(torch.Tensor, torch_internals.empty_on_host())
    _core.connect_transport(collectives.group_size, collectives.exchange)


def _openmp_team_is_ready() -> bool:
    """Whether PyTorch's threads would take up a kernel's work sooner than our pool does."""
    return os.environ.get("OMP_WAIT_POLICY", "").lower() != "passive" and openmp_is_safe()


def openmp_is_safe() -> bool:
    """In a forked child, OpenMP waits for ever on threads that stayed behind in the parent."""
    forked_without_exec = 0x40
    try:
        flags = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6])
    except OSError:
        return False
    return not flags & forked_without_exec


@contextlib.contextmanager
def _without_telemetry() -> Iterator[None]:
    """Its uploader is a thread that a forked child would wait for, for ever, when it exits."""
    name = "ORT_DISABLE_TELEMETRY"
    chosen = name in os.environ
    os.environ.setdefault(name, "1")
    try:
        yield
    finally:
        if not chosen:
            os.environ.pop(name, None)


def start(threads: int | None = None) -> int:
    """Starts the engine unless it runs already, and returns the size of its thread pool."""
    global _pool_size
    if not _pool_size:
        warn_if_untested()
        connect_torch()
        cores = usable_cores()
        with _without_telemetry():
            _pool_size = _core.start_engine(
                str(library_path()), threads or min(torch.get_num_threads(), cores)
            )
        _core.set_team(
            torch_internals.extension_path(),
            threads or cores,
            follows=not threads,
            borrows=_openmp_team_is_ready(),
        )
        if (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        ):
            _core.end_runs_on_interrupt()
    if threads is not None and threads != _pool_size:
        warnings.warn(
            f"ortbridge: threads={threads} is ignored. The process has one thread pool, "
            f"and its size was fixed at {_pool_size} on first use.",
            stacklevel=2,
        )
    return _pool_size

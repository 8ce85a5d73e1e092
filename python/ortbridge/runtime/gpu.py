"""Graphs on an NVIDIA GPU: the libraries that they need, and what surrounds each call."""

import contextlib
import ctypes
import functools
import re
from pathlib import Path

import torch

from ortbridge import _core, torch_internals
from ortbridge.runtime import engine
from ortbridge.torch_internals import BoxedCall

_DRIVER = "libcuda.so.1"
# A library names those that it needs within so many bytes of its start.
_NAMES_BYTES = 1 << 20


def provider_library() -> Path:
    return engine.library_path().with_name("libonnxruntime_providers_cuda.so")


def provider_cuda_version() -> str | None:
    """The release of CUDA that the installed `onnxruntime-gpu` was built for."""
    facts = engine.library_path().with_name("build_and_package_info.py")
    found = re.search(r"cuda_version = .([\d.]+)", facts.read_text()) if facts.exists() else None
    return found[1] if found else None


def version_conflict() -> str | None:
    """Why the provider cannot use PyTorch's CUDA libraries, if it cannot."""
    ours, theirs = provider_cuda_version(), torch.version.cuda
    if ours is None or theirs is None or _major(ours) == _major(theirs):
        return None
    return (
        f"onnxruntime-gpu is built for CUDA {ours}, and PyTorch for CUDA {theirs}. Install "
        f"an onnxruntime-gpu for CUDA {_major(theirs)}, or a PyTorch for CUDA {_major(ours)}"
    )


def _major(version: str) -> str:
    return version.partition(".")[0]


@functools.cache
def load_provider_libraries() -> None:
    """The provider looks for cuDNN and cuBLAS by name, and finds PyTorch's once they are loaded."""
    if torch.cuda.is_available():
        torch.cuda.init()
        with contextlib.suppress(RuntimeError):
            torch.backends.cudnn.version()
    # ONNX Runtime would give the loader's words alone. The provider itself cannot be tried here, as
    # loading it without ONNX Runtime crashes.
    with provider_library().open("rb") as file:
        start = file.read(_NAMES_BYTES)
    for name in sorted(set(re.findall(rb"\0(libcu[a-zA-Z]+\.so\.\d+)(?=\0)", start))):
        try:
            ctypes.CDLL(name.decode())
        except OSError as error:
            raise RuntimeError(
                f"ortbridge: ONNX Runtime's CUDA provider needs {name.decode()}, which cannot be "
                f"loaded ({error}). {_advice(name.decode())}."
            ) from None


def _advice(library: str) -> str:
    if library == _DRIVER:
        return "Install NVIDIA's driver"
    return version_conflict() or "Install a CUDA build of PyTorch, which brings it"


def libraries() -> tuple[str, str, str]:
    """CUDA's driver, the NVRTC that PyTorch has loaded, and the way to PyTorch's C interface."""
    nvrtc = f"libnvrtc.so.{_major(torch.version.cuda or '')}"
    return _DRIVER, nvrtc, torch_internals.extension_path()


def connect() -> None:
    """Lets our CUDA operators compile and launch kernels, and call PyTorch's."""
    try:
        _core.connect_gpu(*libraries(), *torch_internals.handle_converters())
    except RuntimeError as error:
        raise RuntimeError(
            f"ortbridge: a graph on a GPU needs NVIDIA's driver, and the NVRTC that comes with "
            f"PyTorch: {error}."
        ) from None


def runner(
    executable: _core.Executable, settings: _core.SessionSettings, device: torch.device
) -> tuple[_core.Runner, BoxedCall]:
    """The program for a graph of our CUDA operators, and its call."""
    connect()
    index = device.index if device.type == "cuda" else None
    # The provider makes its own device the current one, and leaves it so.
    on_device = functools.partial(torch.cuda.device, -1 if index is None else index)
    with on_device():
        if index is not None:
            # The provider copies constants on another stream, to memory that this one just freed.
            torch.cuda.current_stream().synchronize()
        made = _core.Runner(executable, settings, index, True)

    def call(arguments: list[object]) -> object:
        # The graph has autocast's casts in it.
        with on_device(), torch_internals.autocast_disabled():
            return made(arguments)

    return made, call

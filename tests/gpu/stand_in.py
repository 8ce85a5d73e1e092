"""Runs graphs for a GPU on CPU tensors: the same passes, operators and kernel source.

host_driver.cpp takes the place of CUDA's driver and NVRTC, and PyTorch's CPU kernels that of its
CUDA ones. A process that has used this cannot use a real GPU, as it loads its driver once.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import zlib
from pathlib import Path

import torch

HERE = Path(__file__).parent
_SOURCES = [HERE / "host_driver.cpp", HERE / "host_kernel.h"]
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:16]
# Kernels that were built before are kept.
FOLDER = HERE.parents[1] / "build" / "stand-in" / _DIGEST
# It links to PyTorch, whose C interface is found through it.
_TORCH = torch._C.__file__
_LIBRARY = FOLDER / f"libdriver-{zlib.crc32(os.fsencode(_TORCH))}.so"

_kernels = torch.library.Library("aten", "IMPL")


@functools.cache
def driver():
    if not _LIBRARY.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        own = FOLDER / f"{os.getpid()}.part"
        shutil.copy(_SOURCES[1], own)
        own.rename(FOLDER / _SOURCES[1].name)
        build = ["c++", "-std=c++17", "-shared", "-fPIC", _SOURCES[0], "-ldl", "-o", own]
        subprocess.run([*build, "-Wl,--no-as-needed", _TORCH], check=True)
        own.rename(_LIBRARY)
    library = ctypes.CDLL(_LIBRARY)
    (ctypes.c_char * 4096).in_dll(library, "folder").value = bytes(FOLDER)
    # PyTorch has these only for CUDA.
    for name in ("mm.dtype", "bmm.dtype"):
        _kernels.impl(name, lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")
    return library


def install(set_attribute=setattr):
    """From now on, each graph is compiled for a GPU."""
    from ortbridge import _core
    from ortbridge.runtime import gpu, providers

    driver()
    set_attribute(gpu, "libraries", lambda: (str(_LIBRARY),) * 3)
    gpu_target = _core.Target(_core.Device.cuda, _core.OperatorSet.native)
    set_attribute(providers, "target_on", lambda device, chosen: gpu_target)


def launches():
    """How many kernels of ours have been launched."""
    return ctypes.c_long.in_dll(driver(), "launches").value


def nvrtc_options():
    return (ctypes.c_char * 4096).in_dll(driver(), "options").value.decode().split()


@contextlib.contextmanager
def only_counting(folder=FOLDER):
    """No kernel is built or run, so results mean nothing. Each one's source goes to `folder`."""
    computes = ctypes.c_int.in_dll(driver(), "computes")
    place = (ctypes.c_char * 4096).in_dll(driver(), "folder")
    computes.value, place.value = 0, bytes(folder)
    try:
        yield
    finally:
        computes.value, place.value = 1, bytes(FOLDER)

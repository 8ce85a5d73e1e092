"""The part of every key that is not the model: this installation, the machine and the options."""

import dataclasses
import functools
import hashlib
import os
import platform
import sys
from pathlib import Path

from ortbridge import _core, disk_cache, observers
from ortbridge.options import Options
from ortbridge.runtime import engine, providers
from ortbridge.torch_internals import tracing_state

_PACKAGE = Path(disk_cache.__file__).parent
# Not the clock or the microcode, which differ among the machines of one kind.
_PROCESSOR_FIELDS = ("model name", "flags", "CPU implementer", "CPU part", "Features")


def is_on(options: Options) -> bool:
    """Whoever watches the compiler must see it work."""
    is_watched = observers.active or options.dump_dir or os.environ.get("ORTBRIDGE_DEBUG")
    return not is_watched and disk_cache.folder() is not None and tracing_state.can_save()


def key(options: Options, *more: object) -> str:
    """Raises `Unprovable` where PyTorch's state cannot be described."""
    engine.start(options.threads)
    # The size of the pool changes no graph.
    settings = dataclasses.replace(options, threads=None)
    return disk_cache.digest(
        (_installation(), _processor(), _core.simd_target(), _core.onnxruntime_version()),
        (sys.version, sys.flags.optimize, settings, providers.available()),
        tracing_state.describe(),
        more,
    )


@functools.cache
def _installation() -> str:
    """By content, as an image's layers keep no exact dates."""
    binaries = sorted(Path(_core.__file__).parent.glob("*.so"))
    found = hashlib.sha256()
    for path in (*binaries, *sorted(_PACKAGE.rglob("*.py"))):
        found.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return found.hexdigest()


@functools.cache
def _processor() -> list[str]:
    try:
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        first = ""
    lines = [line for line in first.splitlines() if line.startswith(_PROCESSOR_FIELDS)]
    return [platform.machine(), *lines]

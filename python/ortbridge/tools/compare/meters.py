"""Time and peak memory, measured inside a job's process."""

import contextlib
import ctypes
import gc
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ortbridge.tools.compare.settings import Settings

_SHORTEST_SAMPLE_S = 0.01
_MADV_POPULATE_READ = 22
_libc = ctypes.CDLL(None)


def _status_mb(field: str) -> float:
    for line in Path("/proc/self/status").read_text().splitlines():
        if line.startswith(field):
            return int(line.split()[1]) * 1024 / 1e6
    raise OSError(f"/proc/self/status has no {field}")


def resident_mb() -> float:
    return _status_mb("VmRSS")


def _map_libraries() -> None:
    """A forked child maps library pages again as it meets them, which would count as its memory."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions, *_, file = line.split()
        if ".so" in file and permissions.startswith("r"):
            begin, end = (int(address, 16) for address in span.split("-"))
            _libc.madvise(ctypes.c_void_p(begin), ctypes.c_size_t(end - begin), _MADV_POPULATE_READ)


def _gpu_used_mb() -> float:
    free, total = torch.cuda.mem_get_info()
    return (total - free) / 1e6


class PeakMemory:
    """The kernel's high-water mark of resident memory, above its level when this was made."""

    def __init__(self, gpu: bool = False) -> None:
        self._gpu = gpu
        _map_libraries()
        self.restart()
        self._baseline = resident_mb()
        self._gpu_baseline = _gpu_used_mb() if gpu else 0.0

    def restart(self) -> None:
        """Forgets the peak so far, and keeps the baseline."""
        gc.collect()
        # Free pages that malloc holds would be used again without being counted.
        with contextlib.suppress(AttributeError):
            _libc.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        if self._gpu:
            torch.cuda.empty_cache()

    def read(self, stage: str) -> dict[str, float]:
        peaks = {f"{stage}_peak_mb": max(0.0, _status_mb("VmHWM") - self._baseline)}
        if self._gpu:
            # PyTorch's and ORT's GPU allocators keep what they take: the level is the peak.
            peaks[f"{stage}_gpu_peak_mb"] = max(0.0, _gpu_used_mb() - self._gpu_baseline)
        return peaks


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    """The function's result, and the seconds until the device had finished."""
    start = time.perf_counter()
    result = function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def _sample_ms(function: Callable[[], Any]) -> float:
    """The time of a call. A short one is repeated, or a whole measurement would pass in a blink."""
    total, calls = 0.0, 0
    while total < _SHORTEST_SAMPLE_S:
        total += timed(function)[1]
        calls += 1
    return total / calls * 1e3


def steady(function: Callable[[], Any], settings: Settings, stage: str) -> dict[str, float]:
    """The median time of a call and its quartiles, after the warm-ups."""
    for _ in range(settings.warmups):
        function()
    times = [_sample_ms(function) for _ in range(settings.repeats)]
    low, median, high = (
        statistics.quantiles(times, method="inclusive") if len(times) > 1 else times * 3
    )
    return {f"{stage}_ms": median, f"{stage}_p25_ms": low, f"{stage}_p75_ms": high}

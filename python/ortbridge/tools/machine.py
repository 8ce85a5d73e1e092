"""The machine and the versions that a measurement or a bug report should name."""

import contextlib
import os
import platform
from importlib import metadata
from pathlib import Path

from ortbridge.runtime.cores import allowed_cores

_PACKAGES = ["ortbridge", "torch", "onnxruntime", "onnx", "onnxscript", "transformers"]


def processor() -> str:
    with contextlib.suppress(OSError, KeyError):
        lines = [line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines()]
        facts = {key.strip(): value.strip() for key, _, value in lines}
        # In a virtual machine the name alone may not tell the generation.
        return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"
    return platform.machine()


def hardware() -> dict[str, str]:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return {
        "processor": processor(),
        "cores": str(allowed_cores()),
        "memory": f"{memory / 1e9:.0f} GB",
        "system": f"{platform.system()} {platform.machine()}",
    }


def versions() -> dict[str, str]:
    """Of Python and of the packages that matter, with any build of ONNX Runtime under its name."""
    installed = {str(package.name).lower(): package.version for package in metadata.distributions()}
    names = _PACKAGES + sorted(name for name in installed if name.startswith("onnxruntime-"))
    return {"python": platform.python_version()} | {
        n: installed[n] for n in names if n in installed
    }

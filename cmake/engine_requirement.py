"""Decides, at build time, whether ortbridge asks pip for ONNX Runtime.

`onnxruntime`, `onnxruntime-gpu` and `onnxruntime-openvino` all install the same folder, and a
requirement cannot say "any of these". A fixed one would write the CPU package over a user's own. So
we ask for it only when pip builds us for an environment that we can see has none.
"""

import site
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import scikit_build_core


def _builds_for_this_environment() -> bool:
    """pip runs the user's interpreter, with the build tools laid over it from another folder.

    Other front ends (uv, build) run that of a temporary environment, which tells us nothing.
    """
    tools = Path(scikit_build_core.__file__).resolve()
    return not tools.is_relative_to(Path(sys.prefix).resolve())


def _has_onnxruntime() -> bool:
    # pip has taken these folders off sys.path for the build.
    folders = [sysconfig.get_path("platlib"), *site.getsitepackages(site.PREFIXES)]
    if site.ENABLE_USER_SITE:
        folders.append(site.getusersitepackages())
    return any(Path(folder, "onnxruntime", "capi").is_dir() for folder in folders)


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    needed = _builds_for_this_environment() and not _has_onnxruntime()
    engine = project["optional-dependencies"]["cpu"] if needed else []
    return {"dependencies": [*settings["always"], *engine]}


def dynamic_wheel(settings: Mapping[str, Any]) -> dict[str, bool]:
    return {"dependencies": True}

"""Execution providers that are libraries of their own, beside ONNX Runtime's."""

import importlib
import os
import pkgutil
import threading
from pathlib import Path
from typing import NamedTuple

from ortbridge import _core
from ortbridge.runtime import engine

# What ONNX Runtime's guide asks a plugin's package to be called.
_PREFIX = "onnxruntime_ep_"
# By its path, the providers of each library that is registered and has a device.
_registered: dict[Path, list[str]] = {}
_lock = threading.Lock()


class Device(NamedTuple):
    provider: str
    type: str
    vendor: str


def devices() -> list[Device]:
    engine.start()
    return [Device(*each) for each in _core.provider_devices()]


def installed() -> dict[str, str]:
    """By the name of each provider that a package holds, the path of its library."""
    names = (each.name for each in pkgutil.iter_modules() if each.name.startswith(_PREFIX))
    packages = map(importlib.import_module, names)
    return {name: each.get_library_path() for each in packages for name in each.get_ep_names()}


def register(library: str | os.PathLike[str], name: str = "") -> list[str]:
    path = Path(library).expanduser().resolve()
    if not path.is_file():
        raise FileNotFoundError(f"ortbridge: the provider's library '{library}' does not exist.")
    with _lock:
        if path not in _registered:
            before = devices()
            try:
                _core.register_plugin(name or str(path), str(path))
            except RuntimeError as error:
                message = f"ortbridge: '{library}' cannot be loaded as a provider: {error}"
                raise RuntimeError(message) from None
            _registered[path] = list(
                dict.fromkeys(x.provider for x in devices() if x not in before)
            )
    return _registered[path]


def provider_for(given: str | os.PathLike[str], options: dict[str, str]) -> str | None:
    """The provider that a name or a library's path stands for, or None for an unknown name."""
    if not isinstance(given, str) or os.sep in given or ".so" in given or ".dylib" in given:
        name = next(iter(register(given)), None)
    elif any(device.provider == given for device in devices()):
        name = given
    elif library := installed().get(given):
        register(library, given)
        name = given
    else:
        return None
    kinds = [device.type for device in devices() if device.provider == name]
    if "device_type" in options:
        options["device_type"] = options["device_type"].strip().upper()
    if not kinds or options.get("device_type", kinds[0]) not in kinds:
        raise ValueError(
            f"ortbridge: {name or given} has no {options.get('device_type', 'device')} on this "
            f"machine. It has {', '.join(kinds) or 'none'}; `ortbridge doctor` lists all devices."
        )
    return name

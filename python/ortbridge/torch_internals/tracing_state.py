"""All of PyTorch's state that tracing reads, for the key of what is kept on disk."""

import json
import os
import types
from typing import Any

import torch

from ortbridge.torch_internals import TORCH_FOLDER
from ortbridge.torch_internals.fingerprints import Fingerprints, Unprovable, is_plain

# A guard that another release adds, or leaves out, could make a stale entry look fresh.
CHECKED_RELEASES = ("2.13.",)


def is_checked_release() -> bool:
    return torch.__version__.startswith(CHECKED_RELEASES)


def can_save() -> bool:
    return is_checked_release() and not torch.compiler.config.force_disable_caches


def describe() -> list[object]:
    """Raises `Unprovable` under a mode or a transform, whose code would be part of the trace."""
    from torch._dynamo import compiled_autograd, config
    from torch._functorch import config as autograd_config
    from torch.fx.experimental import _config as size_config

    if (
        torch._C._len_torch_function_stack()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._autograd._top_saved_tensors_default_hooks(True)
        or config.compiled_autograd
        or compiled_autograd.compiled_autograd_enabled
    ):
        raise Unprovable("a mode, a transform or a hook on saved tensors is active")
    guarded = json.loads(torch._C._dynamo.guards.GlobalStateGuard().__getstate__())
    # No graph of ours depends on it, and a container seldom has the cores that its image had.
    del guarded["num_threads"]
    attention = torch.backends.cuda
    return [
        (torch.__version__, torch.version.git_version, torch.backends.cpu.get_cpu_capability()),
        guarded,
        (torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()),
        torch.backends.mkldnn.enabled,
        (attention.flash_sdp_enabled(), attention.math_sdp_enabled()),
        attention.fp16_bf16_reduction_math_sdp_allowed(),
        torch.backends.mha.get_fastpath_enabled(),
        torch._C._is_view_replay_enabled(),
        *map(_settings, (config, autograd_config, size_config, torch.compiler.config)),
        _replaced_functions(),
    ]


def folded_answers() -> list[object]:
    """What Dynamo takes for constants with no guard, since they never change within a process."""
    ranks = torch.distributed
    is_rank = ranks.is_available() and ranks.is_initialized()
    return [
        (torch.cuda.is_available(), torch.xpu.is_available(), torch.backends.mps.is_available()),
        (ranks.get_rank(), ranks.get_world_size()) if is_rank else None,
    ]


def _settings(config: Any) -> dict[str, Any]:
    # To read a deprecated one would warn.
    names = (n for n, entry in config._config.items() if not getattr(entry, "deprecated", False))
    values = {name: getattr(config, name) for name in names}
    # Some are folders for logs, which follow the working directory.
    return {
        name: value
        for name, value in values.items()
        if is_plain(value) and not isinstance(value, frozenset) and os.sep not in str(value)
    }


def _replaced_functions() -> dict[str, str]:
    """PyTorch's functions call each other unseen by Dynamo, and a library may replace one."""
    prints = Fingerprints()
    return {
        f"{owner.__name__}.{name}": prints.of(value)
        for owner in (torch, torch.nn.functional, torch.Tensor)
        for name, value in list(vars(owner).items())
        if type(value) is types.FunctionType
        and not value.__code__.co_filename.startswith(TORCH_FOLDER)
    }

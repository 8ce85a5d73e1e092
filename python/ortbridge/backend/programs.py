"""Opens the session of a compiled program."""

import dataclasses

import torch

from ortbridge import _core, observers, torch_internals
from ortbridge.backend import stitching
from ortbridge.backend.unusual_tensors import refuse_tangents
from ortbridge.ops import seeds
from ortbridge.options import Options
from ortbridge.runtime import engine, gpu, providers
from ortbridge.torch_internals import BoxedCall


def open_session(
    executable: _core.Executable,
    kind: observers.GraphKind,
    options: Options,
    device: torch.device,
    has_float64: bool,
    profile_prefix: str = "",
) -> tuple[_core.Runner, BoxedCall]:
    chosen = providers.choose(options.providers, device)
    on_gpu = providers.target_on(device, chosen).has_cuda_kernels
    settings = _core.SessionSettings()
    settings.providers = chosen
    settings.config = dict(options.session_options)
    settings.profile_prefix = profile_prefix
    settings.optimizer_level = 0 if on_gpu else providers.optimizer_level(chosen)
    disabled = engine.UNSOUND_OPTIMIZERS + engine.IMPRECISE_OPTIMIZERS
    if has_float64:
        disabled.append("MatmulTransposeFusion")  # 1.24 has no kernel for what it makes.
    settings.disabled_optimizers = disabled
    if on_gpu:
        runner, call = gpu.runner(executable, settings, device)
    else:
        cuda_device = device.index or 0 if device.type == "cuda" else None
        with torch.cuda.device(-1 if cuda_device is None else cuda_device):
            runner = _core.Runner(executable, settings, cuda_device, kind != "backward")
        providers.warn_of_idle(runner.idle_providers)
        call = providers.in_stream_order(runner, device)
    return runner, torch_internals.heeding_modes(call, f"ortbridge::{kind}", refuse_tangents)


@dataclasses.dataclass(frozen=True)
class WholeProgram:
    """A graph on the CPU that leaves nothing to PyTorch, as a plain value."""

    executable: bytes
    kind: observers.GraphKind
    has_float64: bool
    seed_count: int
    # By their place, the inputs that are first copied to another memory order.
    orders: dict[int, list[int]]

    def open(self, options: Options) -> BoxedCall:
        executable, host = _core.Executable.from_bytes(self.executable), torch.device("cpu")
        _, call = open_session(executable, self.kind, options, host, self.has_float64)
        call = stitching.with_orders(call, self.orders)
        return torch_internals.boxed(seeds.drawing(call, self.seed_count, host))

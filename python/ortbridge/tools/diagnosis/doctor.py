"""`ortbridge doctor`. It imports as it goes, because any part may be what is broken."""

from ortbridge.tools import machine
from ortbridge.tools.messages import one_line


def _show(name: str, value: object) -> None:
    print(f"{name:<22}{value}", flush=True)


def _show_engine() -> None:
    import torch

    from ortbridge import _core
    from ortbridge.options import Options
    from ortbridge.runtime import engine

    options = Options.parse(None)
    threads = engine.start(options.threads)
    _show("ONNX Runtime library", f"{engine.library_path()} ({_core.onnxruntime_version()})")
    _show("providers", ", ".join(_core.available_providers()))
    _show_devices()
    _show("GPU", torch.cuda.get_device_name() if torch.cuda.is_available() else "none")
    _show_cuda()
    _show("SIMD target", _core.simd_target())
    _show("threads", f"{threads} (PyTorch: {torch.get_num_threads()})")
    _show("default options", options.given() or "none")


def _show_devices() -> None:
    from ortbridge import _core
    from ortbridge.runtime import plugins

    for name, library in plugins.installed().items():
        try:
            if name not in _core.available_providers() and not plugins.register(library, name):
                _show("plugin", f"{name} finds no device")
        except (OSError, RuntimeError) as error:
            _show("plugin", one_line(error))
    for device in plugins.devices():
        _show("device", f"{device.type} by {device.vendor}, for {device.provider}")


def _show_cuda() -> None:
    import torch

    from ortbridge.runtime import gpu

    versions = {"PyTorch": torch.version.cuda, "ONNX Runtime": gpu.provider_cuda_version()}
    _show("CUDA", ", ".join(f"{name}: {version or 'none'}" for name, version in versions.items()))
    if conflict := gpu.version_conflict():
        _show("CUDA versions differ", conflict)


def _check_a_model(device: str) -> bool:
    import torch

    from ortbridge.tools.diagnosis.verification import verify

    if "ortbridge" not in torch.compiler.list_backends():
        raise LookupError("torch.compile cannot find the backend; install ortbridge with pip")
    nn = torch.nn
    layers = [nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 4)]
    model, x = nn.Sequential(*layers).to(device), torch.randn(8, 16, device=device)
    report = verify(model, x, ortbridge_options={"strict": True})
    good = report.ok and not report.notes
    name = "a small model" if device == "cpu" else "the same on the GPU"
    _show(name, "ok: outputs and gradients agree with eager" if good else report)
    return good


def _devices() -> list[str]:
    import torch

    from ortbridge.runtime import providers

    has_gpu = torch.cuda.is_available() and providers.CUDA in providers.available()
    return ["cpu", "cuda"] if has_gpu else ["cpu"]


def doctor() -> bool:
    """Prints the facts that a bug report needs, and tells whether all is well."""
    for name, value in (machine.versions() | machine.hardware()).items():
        _show(name, value)
    try:
        _show_engine()
        return all(map(_check_a_model, _devices()))
    except Exception as error:
        _show("FAILED", one_line(error))
        return False

"""The model that a command works on: the user's, one from Hugging Face, or a built-in one."""

import importlib.util
import random
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ortbridge.tools.messages import UsageError, one_line
from ortbridge.torch_internals import pytree


@dataclass
class Workload:
    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def inputs(self) -> list[torch.Tensor]:
        leaves = pytree.tree_leaves((self.args, self.kwargs))
        return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def load(spec: str, *, train: bool = False, device: str | None = None) -> Workload:
    """Builds `file.py:function`, `hf:NAME`, `convnet:SIZE` or `llama:LAYERS`, from fixed seeds."""
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    kind, _, name = spec.partition(":")
    try:
        built = _BUILDERS[kind](name) if kind in _BUILDERS else _from_file(spec)
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot build {spec}: {one_line(error)}") from error
    if isinstance(built.model, nn.Module):
        built.model.train(train)
    if device is not None:
        _move(built, device)
    return built


def _move(workload: Workload, device: str) -> None:
    try:
        if isinstance(workload.model, nn.Module):
            workload.model.to(device)
        workload.args, workload.kwargs = pytree.tree_map_only(
            torch.Tensor, lambda tensor: tensor.to(device), (workload.args, workload.kwargs)
        )
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"cannot use the device {device}: {one_line(error)}") from error


def _from_file(spec: str) -> Workload:
    file, _, name = spec.rpartition(":")
    path = Path(file).resolve()
    # As if the file were run: it may import its neighbours, and pickle must find its classes.
    module_name = path.stem if path.stem not in sys.modules else f"_model_{path.stem}"
    found = importlib.util.spec_from_file_location(module_name, path)
    if found is None or found.loader is None:
        raise UsageError(f"{file} is not a Python file")
    sys.path.insert(0, str(path.parent))
    module = sys.modules[module_name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    function = getattr(module, name, None)
    if not callable(function):
        raise UsageError(f"{file} has no function named {name}")
    match function():
        case (model, Mapping() as kwargs) if callable(model):
            return Workload(model, (), dict(kwargs))
        case (model, [*args], Mapping() as kwargs) if callable(model):
            return Workload(model, tuple(args), dict(kwargs))
        case (model, [*args]) if callable(model):
            return Workload(model, tuple(args), {})
        case (model, *args) if callable(model) and all(torch.is_tensor(arg) for arg in args):
            return Workload(model, tuple(args), {})
    raise UsageError(f"{spec} must return (model, args) or (model, args, kwargs)")


def _convnet(size: str) -> Workload:
    # Side of the image, channels, and width of the hidden layer, which holds most of the weights.
    side, channels, hidden = {
        "small": (32, 8, 72),
        "middle": (64, 32, 832),
        "large": (128, 32, 3840),
    }[size]

    def block(inputs: int, outputs: int) -> list[nn.Module]:
        norm = nn.BatchNorm2d(outputs)
        return [nn.Conv2d(inputs, outputs, 3, padding=1), norm, nn.ReLU(), nn.MaxPool2d(2)]

    model = nn.Sequential(
        *block(3, channels),
        *block(channels, 2 * channels),
        nn.Flatten(),
        nn.Linear(2 * channels * (side // 4) ** 2, hidden),
        nn.ReLU(),
        nn.Linear(hidden, 10),
    )
    return Workload(model, (torch.randn(8, 3, side, side),), {})


def _transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise UsageError("this model needs transformers: pip install transformers") from None
    return transformers


def _llama(layers: str) -> Workload:
    transformers = _transformers()
    config = transformers.LlamaConfig(
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=int(layers),
        num_attention_heads=9,
        num_key_value_heads=3,
        vocab_size=8192,
        use_cache=False,
    )
    tokens = torch.randint(config.vocab_size, (2, 128))
    return Workload(transformers.LlamaForCausalLM(config), (), {"input_ids": tokens})


def _pretrained(name: str) -> Workload:
    transformers = _transformers()
    config = transformers.AutoConfig.from_pretrained(name)
    config.use_cache = False
    architecture = (config.architectures or ["AutoModel"])[0]
    loader = getattr(transformers, architecture, transformers.AutoModel)
    model = loader.from_pretrained(name, config=config, dtype=torch.float32)
    kwargs = {model.main_input_name: _sample_input(model.main_input_name, config, name)}
    if config.is_encoder_decoder and hasattr(config, "vocab_size"):
        kwargs["decoder_input_ids"] = torch.randint(config.vocab_size, (1, 16))
    return Workload(model, (), kwargs)


def _sample_input(kind: str, config: Any, name: str) -> torch.Tensor:
    if kind == "input_ids":
        length = min(128, getattr(config, "max_position_embeddings", 130) - 2)
        return torch.randint(config.get_text_config().vocab_size, (1, length))
    if kind == "pixel_values":
        side = getattr(config, "image_size", 224)
        sides = (side, side) if isinstance(side, int) else side
        return torch.randn(1, getattr(config, "num_channels", 3), *sides)
    if kind == "input_values":
        return torch.randn(1, 16000)
    if kind == "input_features" and hasattr(config, "max_source_positions"):
        return torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)
    raise UsageError(f"cannot make up {kind} for {name}: use --model file.py:function")


_BUILDERS = {"convnet": _convnet, "llama": _llama, "hf": _pretrained}

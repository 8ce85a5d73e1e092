"""Whole `transformers` models against eager: outputs, gradients and generated tokens."""

import copy

import pytest
import torch
from conformance.architectures import ARCHITECTURES, text
from conformance.closeness import require_agreement, widened
from torch.utils._pytree import tree_leaves

from ortbridge import observers

QUICK = ("qwen3_moe",)


def quick_or_slow(names, quick):
    return [pytest.param(n, marks=[] if n in quick else [pytest.mark.slow]) for n in names]


def on(device, inputs):
    return {key: x.to(device) for key, x in inputs.items()}


def observe(model, call, inputs):
    """The model's outputs, the gradients of a loss on all of them, and its buffers."""
    model.zero_grad()
    outputs = [x for x in tree_leaves(dict(call(**inputs))) if isinstance(x, torch.Tensor)]
    if torch.is_grad_enabled():
        sum(x.float().sin().mean() for x in outputs if x.requires_grad).backward()
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    return outputs, gradients, list(model.buffers())


def compare(model, inputs, **options):
    ours = copy.deepcopy(model)
    compiled = torch.compile(ours, backend="ortbridge", options={"strict": True, **options})

    def referee():
        wide = copy.deepcopy(model).double()
        return observe(wide, wide, widened(inputs))

    with observers.observe() as observer:
        actual = observe(ours, compiled, inputs)
    assert observer.graphs, "nothing was compiled"
    require_agreement(actual, observe(model, model, inputs), referee, normwise=True)


@pytest.mark.parametrize("name", quick_or_slow(ARCHITECTURES, QUICK))
def test_outputs_and_gradients(name, device):
    architecture = ARCHITECTURES[name]
    compare(architecture.build().to(device), on(device, architecture.inputs()))


@pytest.mark.parametrize("name", quick_or_slow(ARCHITECTURES, ["convnext"]))
def test_frozen_inference(name, device):
    architecture = ARCHITECTURES[name]
    with torch.no_grad():
        compare(architecture.build().to(device), on(device, architecture.inputs()), freeze=True)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", quick_or_slow(["llama", "gpt2", "gemma2", "t5"], ["llama"]))
def test_generate_gives_eagers_tokens(name, cache, device):
    model = ARCHITECTURES[name].build(initializer_range=0.5).to(device)
    prompt = {key: value.flip(1).to(device) for key, value in text().items()}
    settings = {"min_new_tokens": 8, "max_new_tokens": 8, "cache_implementation": cache}
    # On a GPU, transformers would compile a model with a static cache itself, with Inductor.
    settings["disable_compile"] = True
    expected = model.generate(**prompt, **settings)
    model.compile(backend="ortbridge", fullgraph=True, options={"strict": True})
    assert model.generate(**prompt, **settings).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        pytest.param(name, precision, marks=[] if i == j else [pytest.mark.slow])
        for i, name in enumerate(["bert", "llama", "convnext"])
        for j, precision in enumerate(["autocast", "float16", "bfloat16"])
    ],
)
def test_reduced_precision(name, precision, device):
    architecture = ARCHITECTURES[name]
    model, inputs = architecture.build().to(device), on(device, architecture.inputs())
    if precision != "autocast":
        dtype = getattr(torch, precision)
        model.to(dtype)
        inputs = {key: x.to(dtype) if x.is_floating_point() else x for key, x in inputs.items()}
    with torch.autocast(device, enabled=precision == "autocast"):
        compare(model, inputs)

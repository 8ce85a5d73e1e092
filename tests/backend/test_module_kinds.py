"""ORTModule on classes that are made or called in their own ways."""

import io

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.parametrize import remove_parametrizations

import ortbridge
from ortbridge import observers


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.second(self.first(x))


def test_wrapping_registers_no_new_class():
    registry = []

    class Registered(Net):
        def __init_subclass__(cls):
            registry.append(cls)

    class Model(Registered):
        pass

    ortbridge.ORTModule(Model())
    assert registry == [Model]


def test_slots_are_shared():
    class Scaled(Net):
        __slots__ = ("scale",)

        def forward(self, x):
            return super().forward(x) * self.scale

    model, x = Scaled(), torch.randn(2, 4)
    model.scale = 2.0
    wrapped = ortbridge.ORTModule(model, strict=True)
    assert wrapped.scale == 2
    wrapped.scale = 3.0
    assert model.scale == 3
    torch.testing.assert_close(wrapped(x), model(x))


@pytest.mark.parametrize("reaches_forward", [False, True])
def test_a_models_own_call_is_compiled(reaches_forward):
    class Called(Net):
        def __call__(self, x):
            return (super().__call__(x) if reaches_forward else self.first(x)).tanh()

    model, x = Called(), torch.randn(2, 4)
    with observers.observe() as observer:
        torch.testing.assert_close(ortbridge.ORTModule(model, strict=True)(x), model(x))
    (graph,) = observer.graphs
    assert "aten.tanh.default" in [str(node.target) for node in graph.module.graph.nodes]


@pytest.mark.parametrize("kind", ["forward", "forward_pre"])
def test_a_hook_for_all_modules_fires_from_when_it_is_added_until_it_is_removed(kind):
    register = getattr(nn.modules.module, f"register_module_{kind}_hook")
    wrapped, x, seen = ortbridge.ORTModule(Net(), strict=True), torch.randn(2, 4), []
    wrapped(x)
    with register(lambda module, *_: seen.append(type(module).__name__)):
        wrapped(x)
    wrapped(x)
    assert sorted(seen) == ["Linear", "Linear", "Net"]


def test_the_jit_tracer_sees_the_plain_model():
    model, x = Net(), torch.randn(2, 4)
    torch.testing.assert_close(torch.jit.trace(ortbridge.ORTModule(model), x)(x), model(x))


def test_an_operators_error_is_eagers_own():
    model, bad = Net(), torch.randn(2, 5)
    wrapped = ortbridge.ORTModule(model, strict=True)
    with pytest.raises(RuntimeError) as eagers:
        model(bad)
    with pytest.raises(RuntimeError) as ours:
        wrapped(bad)
    assert (ours.type, str(ours.value)) == (eagers.type, str(eagers.value))
    torch.testing.assert_close(wrapped(bad[:, :4]), model(bad[:, :4]))


@pytest.mark.parametrize("inside", [False, True])
def test_tracers_see_the_plain_model(inside):
    model, x = Net(), torch.randn(3, 4)
    wrapped = ortbridge.ORTModule(model)
    wrapped(x)
    wrapped = nn.Sequential(wrapped) if inside else wrapped
    for traced in torch.fx.symbolic_trace(wrapped), make_fx(lambda x: wrapped(x))(x):
        torch.testing.assert_close(traced(x), model(x))
    file = io.BytesIO()
    torch.onnx.export(wrapped, (x,), file, dynamo=False)
    torch.testing.assert_close(ortbridge.Session(file.getvalue())(x)[0], model(x))


@pytest.mark.parametrize("first", ["wrapped", "parametrized"])
def test_parametrizations_come_and_go(first):
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    wrapped = ortbridge.ORTModule(
        weight_norm(model) if first == "parametrized" else model, strict=True
    )
    if first == "wrapped":
        wrapped(x)
        weight_norm(wrapped)
    expected = model(x)
    torch.testing.assert_close(wrapped.weight, model.weight)
    torch.testing.assert_close(wrapped(x), expected)
    remove_parametrizations(wrapped, "weight")
    assert type(model) is nn.Linear
    assert isinstance(wrapped, ortbridge.ORTModule)
    torch.testing.assert_close([wrapped(x), model(x)], [expected] * 2)


def test_the_warning_about_a_quantized_model_names_the_line_and_the_layer():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)), {nn.Linear})
    with pytest.warns(UserWarning, match=r"test_module_kinds.py:\d+.*quantized.*That leaves"):
        ortbridge.ORTModule(model)(torch.randn(3, 4))

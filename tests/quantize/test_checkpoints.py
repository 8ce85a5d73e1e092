"""Models that come narrow already: in 16 bits, from torchao, or from torch.ao."""

import warnings

import pytest
import torch
from agreement import check
from exported import check_export
from quantized import error_of, mlp
from torch import nn

import ortbridge

CONFIGS = ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"]


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_are_never_widened_whole(dtype, freeze):
    inputs = [(torch.randn(rows, 97, dtype=dtype),) for rows in (2, 9, 50)]
    layer = nn.Linear(97, 70, bias=False).to(dtype)
    record = check(layer, *inputs[0], then=inputs[1:], dynamic=True, freeze=freeze, atol=0.01)
    assert record.prologue_nodes["Pointwise"] == 0
    assert record.nodes["Pointwise"] <= 1  # For the input.


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_a_16_bit_layer_is_no_further_from_the_exact_answer_than_eager(dtype):
    layer = nn.TransformerEncoderLayer(64, 4, 128, activation="gelu").eval().to(dtype)
    x = torch.randn(9, 2, 64, dtype=dtype)
    record = check(layer, x, freeze=True, atol=0.05, strides=False)
    eagers, exact = layer(x), layer.double()(x.double())
    # To use bfloat16 instructions we round where eager does, and chance decides who is nearer.
    rounds_as_eager = dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    limit = error_of(eagers.double(), exact) * (1.05 if rounds_as_eager else 1)
    assert error_of(record.outputs.double(), exact) <= limit


def from_torchao(config):
    quantization = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(96, 70))
    quantization.quantize_(model, getattr(quantization, config)())
    return model


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("config", CONFIGS)
def test_torchaos_numbers_are_kept_on_our_kernels(config, freeze):
    model, x = from_torchao(config), torch.randn(20, 96)
    options = {"strict": True, "freeze": freeze}
    with torch.no_grad():
        torch.testing.assert_close(ortbridge.ORTModule(model, **options)(x), model(x))
        (partition,) = ortbridge.explain(model, x, ortbridge_options=options).graphs[0].partitions
    assert partition.nodes["ortbridge.Gemm"] == 1
    assert "ortbridge.Pointwise" not in partition.nodes_run_once


@pytest.mark.parametrize("config", CONFIGS)
def test_torchaos_models_are_verified_and_exported_small(config):
    model, x = from_torchao(config), torch.randn(20, 96)
    with torch.no_grad():
        assert ortbridge.verify(model, x).ok
    # A row's largest value lies on a tie, which ONNX Runtime's optimizer may round the other way.
    for ops, tolerance in (("native", 1e-5), ("standard", 5e-3)):
        assert check_export(model, x, ops=ops, atol=tolerance).ByteSize() < 3 * 96 * 70


def test_a_product_with_an_offset_for_vnni_runs_in_integers():
    def product(a, b):
        offset = (a.int() + 128).byte().int() @ b.int() - b.sum(0, True, dtype=torch.int32) * 128
        return offset.float()

    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((9, 96), (96, 70)))
    assert "Reduce" not in check(product, a, b, rtol=0, atol=0).nodes


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = mlp()

    def forward(self, x):
        return self.inner(x.tanh()).sigmoid()


@pytest.mark.filterwarnings("ignore:torch.(ao.)?quantiz")
@pytest.mark.parametrize(
    "wrap", [ortbridge.ORTModule, lambda m: torch.compile(m, backend="ortbridge")]
)
def test_torch_aos_layers_get_one_warning_that_names_the_option(wrap):
    model, x = torch.ao.quantization.quantize_dynamic(Gated(), {nn.Linear}), torch.randn(4, 96)
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("always")
        torch.testing.assert_close(wrap(model)(x), model(x), atol=0.01, rtol=0)
    (message,) = (str(w.message) for w in caught if str(w.message).startswith("ortbridge"))
    assert "torch.ao.quantization" in message
    assert 'quantize="int8"' in message

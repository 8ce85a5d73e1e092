"""The option `quantize` in torch.compile and ORTModule."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from quantized import BOUNDS, Residual, TiedModel, error_of, formats_of, mlp, run
from torch import nn

import ortbridge
from ortbridge import observers


@pytest.mark.parametrize("kind", BOUNDS)
def test_linear_layers_are_near_eager_at_any_size(kind):
    inputs = [torch.randn(2, rows, 96) for rows in (3, 2, 7, 45)]
    record, errors = run(mlp(), *inputs, quantize=kind, dynamic=True)
    assert len(record.graphs) == 1
    assert formats_of(record) == {"0.weight": kind, "2.weight": kind}
    assert all(BOUNDS[kind] / 20 < error < BOUNDS[kind] for error in errors)
    if kind != "bfloat16":
        assert record.nodes["Gemm"] == 2
        assert record.nodes["Pointwise"] == 0


def test_an_outlier_does_not_drown_its_neighbours():
    layer, x = nn.Linear(256, 64, bias=False), torch.randn(9, 256)
    x[:, 7] = 100
    layer.weight.data[:, 7] = 0
    assert run(layer, x)[1][0] < 0.1


class Forms(nn.Module):
    def __init__(self):
        super().__init__()
        self.right, self.left = (nn.Parameter(torch.randn(64, 64) / 8) for _ in range(2))
        self.q, self.k, self.v = (nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        x = torch.addmm(x[0], x[1], self.right, alpha=0.5) + self.left @ x[2]
        x = torch.stack([x, -x]).transpose(1, 2) @ self.right
        return F.scaled_dot_product_attention(*(f(x)[None] for f in (self.q, self.k, self.v)))


def test_a_weight_is_found_on_either_side_and_behind_views():
    record, (error,) = run(Forms(), torch.randn(3, 64, 64))
    assert set(formats_of(record).values()) == {"int8"}
    assert record.nodes["Gemm"] == 4
    assert error < BOUNDS["int8"]


def test_a_tied_table_is_packed_once_and_checks_its_indices():
    model, ids = TiedModel(), torch.randint(1000, (2, 5))
    record, (error,) = run(model, ids, quantize="int4")
    assert formats_of(record)["table.weight"] == "int8"
    assert (record.nodes["GatherPacked"], record.prologue_nodes["PackWeight"]) == (1, 3)
    assert error < BOUNDS["int4"]
    with pytest.raises(RuntimeError, match="out of bounds"):
        run(model, ids + 1000, quantize="int4")


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_convolutions_keep_their_epilogues(kind):
    x = torch.randn(2, 64, 17, 16).to(memory_format=torch.channels_last) + 1
    record, (error,) = run(Residual().eval(), x, quantize=kind)
    layers = {layer.name: layer for layer in record.graphs[0].layers}
    assert layers["spread.weight"].format == kind
    assert "grouped" in layers["depthwise.weight"].reason
    assert (record.nodes["Conv"], record.nodes["Pointwise"]) == (4, 0)
    assert 1e-3 < error < BOUNDS[kind]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_not_finite_stays_so_in_its_own_rows(bad):
    x, image = torch.randn(6, 96), torch.randn(2, 64, 6, 6)
    x[2, 90] = image[1, 5, 0, 0] = bad
    for model, given in ((mlp(), x), (nn.Conv2d(64, 64, 1), image)):
        (y,) = run(model, given)[0].outputs
        assert torch.equal(y.isfinite(), model(given).isfinite())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_keeps_its_dtype(dtype):
    record, (error,) = run(mlp().to(dtype), torch.randn(5, 96, dtype=dtype))
    assert set(formats_of(record).values()) == {"int8"}
    assert error < BOUNDS["int8"]


def test_named_layers_keep_their_precision():
    ids = torch.randint(1000, (2, 5))
    record, (error,) = run(TiedModel(), ids, keep_precision=["head", "body.0"])
    assert formats_of(record) == {
        "table.weight": None,
        "body.0.weight": None,
        "body.2.weight": "int8",
    }
    assert error < BOUNDS["int8"]
    assert run(TiedModel(), ids, keep_precision="*")[1][0] < 1e-5


def test_a_name_that_fits_no_layer_is_reported():
    with pytest.raises(ValueError, match=r"'tail'.*no layer of TiedModel"):
        ortbridge.ORTModule(TiedModel(), quantize="int8", keep_precision=["tail"])
    with pytest.warns(UserWarning, match=r"'tail'.*such as '0.weight'"):
        run(mlp(), torch.randn(2, 96), keep_precision=["tail"])


def test_an_unknown_value_lists_the_known_ones():
    with pytest.raises(ValueError, match="one of 'int8', 'int4', 'bfloat16', not 'int3'"):
        ortbridge.ORTModule(mlp(), quantize="int3")


def test_it_warns_where_it_changes_nothing():
    with pytest.warns(UserWarning, match="add freeze=True"):
        assert run(mlp(), torch.randn(2, 96), freeze=False)[1][0] < 1e-5


@torch.no_grad()
def test_a_wrapper_follows_new_weights_and_survives_a_pickle():
    model, x = mlp(), torch.randn(4, 96)
    wrapped = ortbridge.ORTModule(model, freeze=True, strict=True, quantize=" INT8")
    wrapped(x)
    model.load_state_dict(mlp().state_dict())
    assert 1e-3 < error_of(wrapped(x), model(x)) < BOUNDS["int8"]
    assert torch.equal(pickle.loads(pickle.dumps(wrapped))(x), wrapped(x))


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = mlp().requires_grad_(False)
        self.down, self.up = nn.Linear(96, 32), nn.Linear(32, 96)

    def forward(self, x):
        return self.base(x + self.up(self.down(x)))


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_gradients_flow_through_a_quantized_base(kind):
    model, x, slope = Adapted(), torch.randn(12, 96), torch.randn(12, 96)
    wrapped = ortbridge.ORTModule(model, strict=True, quantize=kind)
    adapters = [model.down.weight, model.up.weight]
    with observers.observe() as observer:
        for _ in range(2):
            expected = torch.autograd.grad(model(x), adapters, slope)
            actual = torch.autograd.grad(wrapped(x), adapters, slope)
            assert all(1e-3 < e < BOUNDS[kind] for e in map(error_of, actual, expected))
            model.up.weight.data.mul_(2)
    forward, backward = ({x.name: x.format for x in graph.layers} for graph in observer.graphs)
    assert (forward["base.0.weight"], backward["base.0.weight"]) == (kind, "int8")
    assert forward["up.weight"] is backward["up.weight"] is None

import pytest
import torch
from agreement import assert_same, check
from exported import check_export, nodes_of
from marks import slow, slow_but
from torch import nn
from torch.nn.utils import rnn

import ortbridge
from ortbridge import observers

CLOSE = {"rtol": 1e-4, "atol": 2e-5}
LAYERS = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": lambda *sizes, **more: nn.RNN(*sizes, nonlinearity="relu", **more),
}
DEEP = {"num_layers": 2, "bidirectional": True, "batch_first": True}


def start_for(cell, *shape):
    return (torch.randn(shape), torch.randn(shape)) if cell == "lstm" else torch.randn(shape)


@pytest.mark.parametrize("cell", slow_but(LAYERS, "lstm"))
def test_one_graph_serves_every_length(cell):
    calls = [(torch.randn(b, t, 5), start_for(cell, 4, b, 19)) for b, t in ((3, 7), (8, 40))]
    layer = LAYERS[cell](5, 19, **DEEP)
    record = check(layer, *calls[0], then=calls[1:], grad=True, dynamic=True, **CLOSE)
    assert len(record.graphs) == 2
    assert record.nodes["Recurrent"] == record.backward_nodes["RecurrentGrad"] == 2


@pytest.mark.parametrize("cell", slow_but(LAYERS, "gru"))
def test_inference_with_no_batch_no_bias_and_frozen_weights(cell):
    record = check(LAYERS[cell](5, 70, bias=False), torch.randn(6, 5), freeze=True, **CLOSE)
    assert record.nodes["Recurrent"] == record.prologue_nodes["PackWeight"] == 1


class Tagger(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.embedding, self.layer, self.head = nn.Embedding(9, 5), layer, nn.Linear(12, 3)

    def forward(self, tokens):
        self.layer.flatten_parameters()
        return self.head(self.layer(self.embedding(tokens))[0].relu_())


def test_ortmodule_stops_compiling_once_the_length_has_varied():
    model = Tagger(nn.GRU(5, 12, batch_first=True))
    wrapped = ortbridge.ORTModule(model, strict=True)
    with observers.observe() as observer:
        for length in (4, 9, 2, 30):
            tokens = torch.randint(9, (3, length))
            results = [m(tokens).square().sum() for m in (wrapped, model)]
            gradients = [torch.autograd.grad(loss, [*model.parameters()]) for loss in results]
            assert_same(*gradients, "gradient", **CLOSE)
    assert [graph.kind for graph in observer.graphs] == ["forward", "backward"] * 2


class Packing(nn.Module):
    def __init__(self, layer, is_sorted, total_length=None):
        super().__init__()
        self.layer, self.is_sorted, self.total_length = layer, is_sorted, total_length

    def forward(self, x, lengths, start=None):
        y, end = self.layer(rnn.pack_padded_sequence(x, lengths, True, self.is_sorted), start)
        padded, counts = rnn.pad_packed_sequence(y, True, -1.0, self.total_length)
        return padded, padded.relu().view(-1) if not self.is_sorted else y.data, counts, end


def test_packed_sequences_of_any_lengths():
    model = Packing(nn.LSTM(3, 4, bidirectional=True), is_sorted=False)
    calls = [(torch.randn(4, 7, 3), torch.tensor(n)) for n in ([3, 6, 1, 3], [7, 2, 7, 4])]
    record = check(model, *calls[0], then=calls[1:], grad=True, **CLOSE)
    assert len(record.graphs) == 2
    assert record.nodes["Recurrent"] == record.backward_nodes["RecurrentGrad"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["lstm", "gru", "relu"])
@pytest.mark.parametrize(("is_sorted", "starts"), [(True, False), (True, True), (False, True)])
def test_packed_sequences_in_other_forms(cell, is_sorted, starts):
    model = Packing(LAYERS[cell](3, 4, **DEEP), is_sorted, total_length=9 if starts else None)
    calls = []
    for lengths in ([5, 3, 3], [8, 7, 2, 2, 1]):
        start = start_for(cell, 4, len(lengths), 4) if starts else None
        given = torch.tensor(lengths if is_sorted else lengths[::-1])
        calls.append((torch.randn(len(lengths), lengths[0] + 1, 3), given, start))
    check(model, *calls[0], then=calls[1:], grad=True, dynamic=True, **CLOSE)


@pytest.mark.slow
@torch.no_grad()
def test_bad_lengths_raise():
    model, x = Packing(nn.GRU(3, 4), is_sorted=True, total_length=4), torch.randn(2, 5, 3)
    wrapped, good = ortbridge.ORTModule(model, strict=True), torch.tensor([4, 2])
    assert_same(wrapped(x, good), model(x, good), "output", **CLOSE)
    bad = {"from 1 to": [3, 0], "padded length": [6, 1], "must fall": [1, 2], "cover": [5, 1]}
    for message, lengths in bad.items():
        with pytest.raises(RuntimeError, match=message):
            wrapped(x, torch.tensor(lengths))


def test_dropout_lies_between_the_layers():
    layer, x = nn.GRU(4, 6, num_layers=2, dropout=0.5), torch.randn(5, 3, 4)
    compiled = torch.compile(layer, backend="ortbridge", fullgraph=True, options={"strict": True})
    with torch.no_grad():
        (y, h), (again, _), eager = compiled(x), compiled(x), layer(x)
    torch.testing.assert_close(h[0], eager[1][0])
    assert y.all()
    assert not torch.equal(y, again)


@pytest.mark.slow
@pytest.mark.parametrize("cell", LAYERS)
def test_float64_runs_as_a_loop(cell):
    layer, x = LAYERS[cell](3, 4, bidirectional=True).double(), torch.randn(5, 2, 3).double()
    record = check(layer, x, then=[(x.repeat(2, 3, 1),)], grad=True, dynamic=True)
    assert record.nodes["Loop"] == record.backward_nodes["Loop"] == 2


@pytest.mark.slow
def test_bfloat16_is_widened():
    layer, x = nn.GRU(3, 4).bfloat16(), torch.randn(5, 2, 3).bfloat16()
    assert check(layer, x, grad=True, rtol=0.05, atol=0.05).nodes["Recurrent"] == 1


@pytest.mark.parametrize("cell", LAYERS)
def test_the_operators_run_in_pytorch_too(cell):
    layer, start = LAYERS[cell](3, 4, bidirectional=True).double(), start_for(cell, 2, 3, 4)
    states = [s.double().requires_grad_() for s in (start if cell == "lstm" else [start])]
    packed = rnn.pack_sequence([torch.randn(n, 3).double() for n in (5, 3, 1)])
    x, parameters = packed.data.requires_grad_(), list(layer.parameters())
    weights, biases = ([p for p in parameters if p.dim() == rank] for rank in (2, 1))
    y, end, _ = torch.ops.ortbridge.recurrent(
        cell, x, torch.stack(states), packed.batch_sizes, weights, biases, False, True
    )
    eager, last = layer(packed, tuple(states) if cell == "lstm" else states[0])
    results = [(y, end), (eager.data, torch.stack(last if cell == "lstm" else [last]))]
    assert_same(*results, "output")
    losses = [y.sin().sum() + end.cos().sum() for y, end in results]
    assert_same(*(torch.autograd.grad(s, [x, *states, *parameters]) for s in losses), "gradient")


def test_other_backends_still_leave_them_alone():
    layer, graphs = nn.GRU(2, 2), []
    check(layer, torch.randn(3, 1, 2), **CLOSE)
    torch.compiler.reset()
    torch.compile(layer, backend=lambda graph, _: graphs.append(graph) or graph)(
        torch.ones(3, 1, 2)
    )
    assert not graphs


class Projecting(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.layer = nn.LSTM(3, 6, 2, proj_size=4, **settings)

    def forward(self, x, hidden, cell, lengths=None):
        if lengths is None:
            return self.layer(x, (hidden, cell))
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        y, end = self.layer(packed, (hidden, cell))
        return y.data, end


@pytest.mark.parametrize("packed", [False, True])
def test_projections(packed):
    model = Projecting(bidirectional=True, bias=packed, batch_first=not packed)
    start = torch.randn(4, 3, 4), torch.randn(4, 3, 6)
    lengths = [torch.tensor([2, 5, 1])] * packed
    x = torch.randn(5, 3, 3) if packed else torch.randn(3, 5, 3)
    check(model, x, *start, *lengths, grad=True, **CLOSE)


def test_projections_are_exported_for_any_length():
    start = torch.randn(2, 3, 4), torch.randn(2, 3, 6)
    x, then = torch.randn(5, 3, 3), [(torch.randn(9, 3, 3), *start)]
    sizes = ({0: torch.export.Dim.DYNAMIC}, None, None)
    model = check_export(Projecting(), x, *start, ops="standard", dynamic=sizes, then=then)
    assert nodes_of(model)["LSTM"] == 2


def test_large_projections_stay_in_pytorch_with_a_warning():
    layer, x = nn.LSTM(3, 520, proj_size=2), torch.randn(5, 2, 3)
    with torch.backends.mkldnn.flags(enabled=False):
        with pytest.warns(UserWarning, match="RNN, GRU, or LSTM"):
            result = ortbridge.ORTModule(layer)(x)
        assert_same(result, layer(x), "output")


class Mixed(nn.Module):
    """The layer gets float32 and then bfloat16, padded and packed."""

    def __init__(self, layer):
        super().__init__()
        self.embedding, self.layer = nn.Linear(3, 3), layer

    def forward(self, x, lengths):
        packed, last = self.layer(nn.utils.rnn.pack_padded_sequence(x, lengths))
        return self.layer(x), self.layer(self.embedding(x)), packed.data, last


@pytest.mark.parametrize(
    ("kind", "settings"), [(nn.LSTM, {}), (nn.LSTM, {"proj_size": 2}), (nn.GRU, {}), (nn.RNN, {})]
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_under_autocast_results_have_eagers_dtypes(kind, settings):
    model = Mixed(kind(3, 4, bidirectional=True, **settings))
    # Without instructions for bfloat16, oneDNN may have no such layer.
    has_layer = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    with torch.autocast("cpu"), torch.backends.mkldnn.flags(enabled=has_layer):
        inputs = torch.randn(5, 2, 3), torch.tensor([5, 3])
        record = check(model, *inputs, grad=True, rtol=0.05, atol=0.05)
    assert record.nodes["Recurrent"] >= 3


@pytest.mark.parametrize(
    ("cell", "ops"),
    [
        ("lstm", "standard"),
        ("gru", "native"),
        ("relu", "standard"),
        *(slow(cell, "standard") for cell in ("gru", "tanh")),
    ],
)
@pytest.mark.filterwarnings("error:The tensor attribute")
def test_export_for_any_length(cell, ops):
    layer, x = LAYERS[cell](5, 6, **DEEP).eval(), torch.randn(2, 6, 5)
    others = [(torch.randn(3, 21, 5),), (torch.randn(1, 1, 5),), (torch.randn(0, 2, 5),)]
    nodes = nodes_of(check_export(layer, x, ops=ops, dynamic=[0, 1], then=others, **CLOSE))
    name = {"lstm": "LSTM", "gru": "GRU", "tanh": "RNN", "relu": "Loop"}[cell]
    assert nodes["Recurrent" if ops == "native" else name] == (4 if cell == "relu" else 2)


def test_an_exported_layer_passes_a_nan_on():
    x, start = torch.randn(5, 3, 2), torch.randn(2, 3, 4)
    x[2, 0, 1] = start[1, 1, 2] = torch.nan
    check_export(nn.GRU(2, 4, bidirectional=True).eval(), x, start, ops="standard", **CLOSE)

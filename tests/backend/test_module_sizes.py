"""How many graphs an ORTModule needs for inputs of changing sizes."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import ortbridge
from ortbridge import observers
from ortbridge.backend import compiled_forward

REQUESTS = [(1, 9), (1, 23), (4, 40), (7, 12), (1, 1), (16, 64)]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.mark.parametrize(("dynamic", "graphs"), [(True, 1), (None, 2), (False, 3)])
def test_dynamic_is_as_in_torch_compile(work, dynamic, graphs):
    model = nn.Linear(4, 2)
    wrapped = ortbridge.ORTModule(model, dynamic=dynamic, strict=True)
    for twin in (wrapped, copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped))):
        for rows in (3, 5, 6):
            x = torch.randn(rows, 4)
            assert_close(twin(x), model(x))
        assert work.since_last()[0] == graphs


def test_dynamic_leaves_the_models_own_numbers_fixed():
    model = Function(lambda x: x.view(len(x), model.heads, -1).softmax(-1) * model.scale)
    model.heads, model.scale = 2, 0.5
    with observers.observe() as observer:
        ortbridge.ORTModule(model, dynamic=True, strict=True)(torch.randn(3, 8))
    (graph,) = observer.graphs
    assert len(graph.module.graph.find_nodes(op="placeholder")) == 3  # Two sizes and the tensor.


def test_dynamic_must_be_a_flag():
    with pytest.raises(TypeError, match="dynamic must be True, False or None"):
        ortbridge.ORTModule(nn.ReLU(), dynamic="yes")


@pytest.mark.usefixtures("checked_release")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("dynamic", "graphs"), [(None, [1, 1, 0, 0, 1, 0]), (True, [1, 0, 0, 0, 1, 0])]
)
@torch.no_grad()
def test_a_service_needs_few_graphs(work, dynamic, graphs):
    """A text of one token has its own, as the model asks whether there are more."""
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
    config = transformers.BertConfig(**sizes, num_hidden_layers=1, vocab_size=50)
    model = transformers.BertModel(config).eval()
    wrapped = ortbridge.ORTModule(model, dynamic=dynamic, freeze=True, strict=True)
    for shape, traced in zip(REQUESTS, graphs, strict=True):
        given = {"input_ids": torch.randint(50, shape), "attention_mask": torch.ones(shape).long()}
        given["attention_mask"][1:, 5:] = 0
        assert_close(wrapped(**given), model(**given))
        assert work.since_last()[0] == traced


def _written_copy(x):
    x = x + 0
    x.transpose(0, 1).contiguous().add_(1)
    return x


# With the number of graphs that each needs for batches of 1 and of 3.
PROGRAMS = {
    "sums": (lambda x: x.softmax(0) * x.mean(0) + x.cumsum(0), 1),
    "reshapes": (lambda x: (x.transpose(1, 2).reshape(len(x), -1) * 2).flatten(), 1),
    "slices": (lambda x: torch.cat([x[1:], x[:2], x[-2:]]), None),
    "squeezes another axis": (lambda x: x.sum(-1, keepdim=True).squeeze(-1), 1),
    "squeezes the batch": (lambda x: x.squeeze(0) + 1, 2),
    "squeezes all": (lambda x: x.squeeze() + 1, 2),
    "asks": (lambda x: x + 1 if len(x) == 1 else x - 1, 2),
    "broadcasts": (lambda x: x + torch.ones(3, 1, 1), 2),
    "writes a copy": (_written_copy, 2),
}


@pytest.mark.usefixtures("checked_release")
@pytest.mark.parametrize("batches", [(1, 3), pytest.param((3, 1), marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("name", PROGRAMS)
@torch.no_grad()
def test_a_batch_of_one_is_as_in_eager(work, name, batches):
    function, graphs = PROGRAMS[name]
    wrapped = ortbridge.ORTModule(Function(function), dynamic=True, strict=True)
    for batch in batches:
        x = torch.randn(batch, 5, 4)
        assert_close(wrapped(x), function(x))
    assert graphs in (None, work.since_last()[1])


def test_the_limit_of_graphs_warns_even_after_another_warning(monkeypatch):
    def function(x):
        x = x + 1
        return x * len(repr(torch.compiler.disable(lambda: 1)()))

    monkeypatch.setitem(compiled_forward._DYNAMO_CONFIG, "recompile_limit", 1)
    wrapped = ortbridge.ORTModule(Function(function), dynamic=False)
    with pytest.warns(UserWarning, match="Dynamo leaves part"):
        wrapped(torch.ones(2))
    with pytest.warns(UserWarning, match="this call needs another"):
        assert_close(wrapped(torch.ones(3)), function(torch.ones(3)))


class Scaling(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = torch.nn.AvgPool1d(2)

    def forward(self, x):
        return self.pool(x[..., : int(x.shape[2] * (2.0 / x.shape[1]))])


@torch.no_grad()
def test_a_size_that_is_a_ratio_of_others_is_fixed(caplog):
    model = Scaling()
    wrapped = ortbridge.ORTModule(model, strict=True)
    with caplog.at_level("INFO", "ortbridge"):
        for x in (torch.randn(1, 3, 12), torch.randn(1, 4, 20), torch.randn(1, 5, 30)):
            torch.testing.assert_close(wrapped(x), model(x))
    assert "gets fixed sizes" in caplog.text

import inspect

import pytest
import torch
from torch import nn

import ortbridge


@torch.library.custom_op("explain_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)
twice.register_autograd(lambda _, gradient: twice(gradient))


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_explain.py:{first + next(i for i, line in enumerate(lines) if text in line)},"


class Split(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        x = twice(self.linear(x))
        return torch.tanh(x * 3 + 1)


def test_names_what_pytorch_runs_in_both_passes():
    model = Split()
    report = ortbridge.explain(model, torch.randn(2, 4))
    assert [graph.kind for graph in report.graphs] == ["forward", "backward"]
    for graph in report.graphs:
        assert len(graph.partitions) == 2
        (left,) = graph.left_to_pytorch
        assert "explain_tests.twice" in left.op
        assert line_of(Split.forward, "twice") in left.location
        assert left.reason in str(report)
    assert "fused: Pointwise(mul, add, tanh)" in str(report)
    assert (model.calls, model.linear.weight.grad) == (0, None)


def breaks(x):
    x = x.sin()
    if x.sum() > 0:
        return x.cos()
    return x


def branches_in_a_loop(x):
    for _ in range(2):
        if x.sum() > 0:
            x = x + 1
    return x


def test_a_graph_break_has_its_line():
    report = ortbridge.explain(breaks, torch.ones(3))
    (found,) = report.graph_breaks
    assert line_of(breaks, "if x.sum()") in found.location
    assert (len(report.graphs), report.skipped_frames) == (2, [])


def test_a_skipped_function_is_reported_each_time():
    for _ in range(2):
        report = ortbridge.explain(branches_in_a_loop, torch.ones(3))
        (found,) = report.skipped_frames
        assert line_of(branches_in_a_loop, "if x.sum()") in found.location
        assert str(report).startswith("No graph reached ortbridge")


def test_says_why_a_large_lstm_with_projections_is_not_compiled():
    lstm = nn.LSTM(2, 520, proj_size=1)
    assert "LSTM" in str(ortbridge.explain(lambda x: lstm(x), torch.ones(1, 2)))


def compiled_in_place(model, **options):
    model.compile(backend="ortbridge", options=options)
    return model


@pytest.mark.parametrize(
    "wrap",
    [
        ortbridge.ORTModule,
        compiled_in_place,
        lambda model, **options: torch.compile(model, backend="ortbridge", options=options),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
@torch.no_grad()
def test_a_compiled_model_keeps_its_options(wrap):
    model, x = wrap(Split(), torch_ops=["aten.tanh"]), torch.ones(1, 4)
    model(x)
    assert "aten.tanh is listed in torch_ops" in str(ortbridge.explain(model, x))
    assert ortbridge.verify(model, x).ok


def test_time_by_operator_counts_one_call():
    report = ortbridge.explain(Split(), torch.ones(64, 4), ortbridge_profile=True)
    for graph in report.graphs:
        nodes = sum(partition.nodes.total() for partition in graph.partitions)
        assert sum(entry.runs for entry in graph.times) == pytest.approx(nodes)
    assert "Time by operator" in str(report)


def test_runs_show_in_torch_profiler():
    model = torch.compile(nn.Linear(2, 2), backend="ortbridge")
    model(torch.ones(2)).sum().backward()
    with torch.profiler.profile() as profile:
        model(torch.ones(2)).sum().backward()
    assert {"ortbridge::forward", "ortbridge::backward"} <= {e.name for e in profile.events()}


@pytest.mark.slow
def test_generate():
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=32)
    model = ortbridge.ORTModule(transformers.GPT2LMHeadModel(config).eval())
    report = ortbridge.explain(model.generate, torch.tensor([[1, 2, 3]]), max_new_tokens=3)
    assert len(report.graphs) >= 2
    assert "ortbridge.Attention" in str(report)

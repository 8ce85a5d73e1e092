import copy
import gc
import inspect
import io
import pickle
import warnings
import weakref
from dataclasses import dataclass
from types import MethodType

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from ortbridge import ORTModule
from ortbridge.backend import compiled_forward


@dataclass
class Result:
    loss: torch.Tensor
    extras: dict


class Net(nn.Module):
    """Has tied, frozen and unused parameters, and a buffer that it writes."""

    width = 6

    def __init__(self):
        super().__init__()
        self.first, self.tied, self.frozen, self.unused = (nn.Linear(6, 6) for _ in range(4))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, pair=(None, 1.0), *, scale=1.0):
        if self.training:
            self.calls += 1
        y = self.tied(self.frozen(self.first(x).tanh())) * pair[1] * scale
        if pair[0] is not None:
            y = y + pair[0]["bias"]
        return Result((y * y).mean(), {"y": [y, None], "name": "net"})


def twins(model, **options):
    return model, ORTModule(copy.deepcopy(model), **{"strict": True, **options})


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters()}


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that have reached the backend."""
    seen, compile_graph = [], compiled_forward.compile_graph

    def counting(graph, *arguments, **options):
        seen.append(graph)
        return compile_graph(graph, *arguments, **options)

    monkeypatch.setattr(compiled_forward, "compile_graph", counting)
    return seen


def test_a_training_script_is_unchanged(graphs):
    plain, wrapped = twins(Net())
    batches = torch.randn(3, 2, 4, 6)
    for model in plain, wrapped:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        for accumulated in batches:
            optimizer.zero_grad()
            for x in accumulated:
                (model(x).loss + model(x.flip(0)).loss * 2).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
    assert_close(wrapped.state_dict(), plain.state_dict())
    assert_close(gradients(wrapped), gradients(plain))
    assert len(graphs) == 1


def test_nested_arguments_and_results():
    x, pair = torch.randn(2, 6), ({"bias": torch.randn(6)}, 2.0)
    expected, actual = (model(x, pair=pair, scale=3) for model in twins(Net()))
    assert_close(actual.extras["y"], expected.extras["y"])
    assert (type(actual), actual.extras["name"]) == (Result, "net")


def test_modes():
    plain, wrapped = twins(Net())
    x = torch.randn(2, 6)
    for mode in torch.no_grad, torch.inference_mode, torch.enable_grad:
        with mode():
            expected, actual = plain.eval()(x).loss, wrapped.eval()(x).loss
        assert_close(actual, expected)
        assert actual.requires_grad == expected.requires_grad
    assert (wrapped.module.training, wrapped.calls) == (False, 0)
    with torch.autocast("cpu"):
        expected, actual = plain.train()(x).loss, wrapped.train()(x).loss
    assert_close(actual, expected)
    assert (actual.dtype, wrapped.calls) == (torch.bfloat16, 1)


def test_hooks_fire_whenever_they_were_added():
    x, logs = torch.randn(2, 6), []
    for model in twins(Net()):
        log = []
        model(x)
        handles = [
            model.register_forward_pre_hook(lambda module, args: (args[0] + 1,)),
            model.first.register_forward_hook(lambda module, args, y: y * 2),
            model.first.bias.register_hook(log.append),
        ]
        model(x).loss.backward()
        for handle in handles:
            handle.remove()
        logs.append([*log, model(x).loss])
    assert_close(*logs)


def test_retain_graph_and_double_backward():
    plain, wrapped = twins(Net())
    x = torch.randn(2, 6, requires_grad=True)
    for model in plain, wrapped:
        model(x).loss.backward()
        loss = model(x).loss
        loss.backward(retain_graph=True)
        loss.backward()
        torch.autograd.grad(model(x).loss, x, create_graph=True)[0].sum().backward()
    assert_close(gradients(wrapped), gradients(plain))


class Dropping(nn.Module):
    def __init__(self, inside):
        super().__init__()
        self.inside = inside
        self.weight = nn.Parameter(torch.rand(256) + 1)

    def drop(self, x):
        return nn.functional.dropout(x * self.weight, 0.5).sin()

    def forward(self, x):
        return checkpoint(self.drop, x, use_reentrant=False) if self.inside else self.drop(x)


@pytest.mark.parametrize("where", ["inside", "around", "around, reentrant"])
def test_a_checkpoint_redraws_the_same_mask(where):
    model = ORTModule(Dropping(where == "inside"), strict=True)
    x = torch.ones(256, requires_grad=True)
    y = model(x) if model.inside else checkpoint(model, x, use_reentrant="reentrant" in where)
    y.sum().backward()
    assert 64 < y.count_nonzero() < 192
    assert_close(model.weight.grad, (y != 0) * 2 * (2 * model.weight).cos())


def test_it_is_still_the_model():
    plain = Net()
    wrapped = ORTModule(plain)
    assert isinstance(wrapped, Net)
    assert isinstance(wrapped, ORTModule)
    assert (wrapped.module, ORTModule(wrapped).module, wrapped.width) == (plain, plain, 6)
    assert inspect.signature(wrapped.forward) == inspect.signature(plain.forward)
    assert inspect.signature(type(wrapped).forward) == inspect.signature(Net.forward)
    assert repr(wrapped) == repr(plain)
    wrapped.note = "shared"
    assert plain.note == "shared"
    assert type(ORTModule(nn.Sequential(nn.ReLU(), nn.Tanh()))[1:]) is nn.Sequential


def test_checkpoints_pass_both_ways_from_a_submodule():
    plain, outer = nn.Sequential(Net()), nn.Sequential(ORTModule(Net()))
    assert list(gradients(outer)) == list(gradients(plain))
    outer.load_state_dict(plain.state_dict())
    plain.load_state_dict(outer.state_dict())
    assert_close(outer.state_dict(), plain.state_dict())


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
def test_copies_are_wrapped_and_independent(duplicate):
    model, x = ORTModule(Net(), strict=True), torch.randn(2, 6)
    expected = model(x).loss
    twin = duplicate(model)
    model.first.weight.data.zero_()
    assert isinstance(twin, ORTModule)
    assert twin.tied.weight is twin.module.first.weight
    assert_close(twin(x).loss, expected)


def test_a_wrapper_inside_another_is_one_graph(graphs):
    plain, x = nn.Linear(3, 3), torch.randn(2, 3)
    outer = ORTModule(nn.Sequential(ORTModule(plain), nn.Tanh()), strict=True)
    assert_close(outer(x), plain(x).tanh())
    assert len(graphs) == 1


def test_a_replaced_forward_wraps_ours(graphs):
    model, x = ORTModule(nn.Linear(3, 3), strict=True), torch.randn(2, 3)
    inner = model.forward
    model.forward = lambda x: inner(x) + 1
    assert_close(model(x), model.module(x) + 1)
    assert len(graphs) == 1


def test_varying_sizes_need_few_graphs(graphs):
    plain, wrapped = twins(nn.Sequential(nn.Linear(6, 5), nn.Tanh()))
    for step in range(30):
        x = torch.randn(2 + step % 7, 3 + step, 6)
        assert_close(wrapped(x), plain(x))
    assert len(graphs) == 2


def test_each_wrapper_has_its_own_budget_and_running_out_is_reported(monkeypatch, graphs):
    class Named(nn.Module):
        def forward(self, x, name):
            return x + len(name)

    monkeypatch.setitem(compiled_forward._DYNAMO_CONFIG, "recompile_limit", 2)
    x = torch.zeros(1)
    lenient, strict = ORTModule(Named()), ORTModule(Named(), strict=True)
    with pytest.warns(UserWarning, match="recompiles") as caught:
        assert [lenient(x, "a" * n).item() for n in range(5)] == list(range(5))
    assert (len(caught), len(graphs)) == (1, 2)
    assert [strict(x, "a" * n).item() for n in range(2)] == [0, 1]
    with pytest.raises(RuntimeError, match="recompiles"):
        strict(x, "other")


class Branch(nn.Module):
    def forward(self, x):
        return x * 2 if x.sum() > 0 else x - x.max().item()


class BranchInLoop(nn.Module):
    def forward(self, x):
        for _ in range(3):
            x = x * 2 if x.sum() > 0 else x - 1
        return x


class Skipped(nn.Module):
    def forward(self, x):
        torch._dynamo.skip_frame()
        return x + 1


@pytest.mark.parametrize(
    "make",
    [
        Skipped,
        BranchInLoop,
        lambda: nn.Sequential(nn.Linear(3, 3), Branch()),
    ],
)
def test_what_dynamo_skips_is_reported(make):
    plain, x = make(), torch.randn(2, 3)
    for _ in range(2):
        strict, lenient = ORTModule(plain, strict=True), ORTModule(plain)
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"(?s)Dynamo leaves part of.*Drop strict"):
                strict(x)
        with pytest.warns(UserWarning, match="Dynamo leaves part of") as caught:
            results = [lenient(x), lenient(x), lenient(x[:1])]
        assert len(caught) == 1
        assert_close(results, [plain(x), plain(x), plain(x[:1])])


def test_a_branch_on_data_leaves_nothing_to_pytorch():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for x in torch.ones(3), -torch.ones(3):
            assert_close(ORTModule(Branch(), strict=True)(x), Branch()(x))


class Picky(nn.Module):
    steps = 0

    def forward(self, x):
        if x.ndim != 1:
            raise ValueError("wants a vector")
        self.steps += 1
        return x[x > 0].sum()


def test_a_models_own_error_passes_and_later_calls_are_compiled(graphs):
    model, x = ORTModule(Picky(), strict=True), torch.tensor([1.0, -2.0, 3.0])
    with pytest.raises(ValueError, match="wants a vector"):
        model(x[None])
    assert [model(x).item() for _ in range(6)] == [4] * 6
    assert model.steps == 6
    assert 1 <= len(graphs) <= 3


def test_counting_flops_runs_one_call_in_pytorch(graphs):
    model, x = ORTModule(nn.Linear(3, 3)), torch.randn(2, 3)
    with pytest.warns(UserWarning, match="DispatchMode"), FlopCounterMode(display=False) as counter:
        expected = model(x)
    assert_close(model(x), expected)
    assert (counter.get_total_flops(), len(graphs)) == (36, 1)


def test_a_dropped_wrapper_is_freed():
    model = ORTModule(nn.Linear(3, 3), strict=True)
    model(torch.randn(2, 3)).sum().backward()
    weight = weakref.ref(model.weight)
    del model
    gc.collect()
    assert weight() is None


def test_wrong_arguments_are_explained():
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module, not function"):
        ORTModule(twins)
    with pytest.raises(TypeError, match="plain module"):
        ORTModule(torch.compile(Net(), backend="ortbridge"))
    with pytest.raises(TypeError, match="lazy"):
        ORTModule(nn.LazyLinear(2))
    with pytest.raises((TypeError, ValueError), match="strict"):
        ORTModule(Net(), stirct=True)


def test_a_subclass_is_refused():
    with pytest.raises(TypeError, match="Subclass the model"):
        type("Scaled", (ORTModule,), {})


def test_a_model_that_was_compiled_in_place_is_refused():
    model = nn.Linear(2, 2)
    model.compile(backend="eager")
    with pytest.raises(TypeError, match="not a compiled one"):
        ORTModule(model)


def test_the_models_own_attribute_called_module_comes_first():
    model = nn.Linear(2, 2)
    model.module = "encoder"
    assert ORTModule(model).module == "encoder"


def test_a_deep_copy_keeps_a_replaced_forward_and_references_to_the_wrapper():
    model, x = ORTModule(nn.Linear(2, 2)), torch.ones(2)
    model.plain_forward = model.forward
    model.forward = MethodType(lambda self, x: 2 * self.plain_forward(x), model)
    twin = copy.deepcopy(model)
    nn.init.zeros_(twin.weight)
    assert twin.plain_forward.__self__ is twin
    assert_close(twin(x), 2 * model.bias)

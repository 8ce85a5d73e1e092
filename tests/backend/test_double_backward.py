"""Backward passes with create_graph=True, and torch.func inside a compiled function."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_same, check
from torch import nn
from torch._higher_order_ops import scan
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import ortbridge
from ortbridge.compiler import FallbackWarning

CLOSE = {"rtol": 1e-4, "atol": 1e-5}
# Other releases than the pinned one may word it otherwise.
REFUSAL = "double backward" + ("" if "2.13" in torch.__version__ else "|does not require grad")


def slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def penalty(model, x):
    y = model(x)
    return y.mean() + (slope(y, x).flatten(1).norm(dim=1) - 1).square().mean()


def residual(model, x):
    """As a physics loss has it: the gradients by the weights are third derivatives."""
    y = model(x)
    return (slope(slope(y, x)[:, 0], x)[:, 0] + y[:, 0]).square().mean()


def gradients(loss, model, x):
    x = x.clone().requires_grad_()
    value = loss(model, x)
    return value, torch.autograd.grad(value, [x, *model.parameters()], materialize_grads=True)


def compare(loss, model, *inputs, strict=True):
    ours = ortbridge.ORTModule(copy.deepcopy(model), strict=strict)
    for x in inputs:
        assert_same(gradients(loss, ours, x), gradients(loss, model, x), "result", **CLOSE)
        assert_same(list(ours.buffers()), list(model.buffers()), "buffer", **CLOSE)


def small():
    return nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 1))


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.inner, self.function = small(), function

    def forward(self, x):
        return self.function(self.inner, x)


def test_gradient_penalty_with_spectral_norm_and_batch_norm():
    normed = nn.utils.parametrizations.spectral_norm
    layers = normed(nn.Conv2d(3, 4, 4, 2, 1)), nn.BatchNorm2d(4), nn.LeakyReLU(0.2), nn.MaxPool2d(2)
    critic = nn.Sequential(*layers, nn.Flatten(), normed(nn.Linear(16, 1)))
    compare(penalty, critic, *torch.randn(2, 5, 3, 8, 8))


def test_third_derivatives():
    compare(residual, small(), torch.randn(6, 2), torch.randn(9, 2))


def test_attention_and_norms():
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True, norm_first=True)
    x, ours = torch.randn(2, 5, 8), ortbridge.ORTModule(copy.deepcopy(layer), strict=True)
    with sdpa_kernel(SDPBackend.MATH):
        expected = gradients(penalty, layer, x)
    assert_same(gradients(penalty, ours, x), expected, "result", **CLOSE)


@pytest.mark.parametrize(
    "function",
    [
        lambda inner, x: inner(x).view(-1)[1:],
        lambda inner, x: checkpoint(inner, x, use_reentrant=False),
        lambda inner, x: torch.fft.rfft(inner(x) * x).abs(),
        lambda inner, x: x * 2,
    ],
)
def test_views_checkpoints_and_constant_slopes(function):
    compare(penalty, Around(function), torch.randn(6, 2))


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        y = (x * scale).sigmoid()
        ctx.save_for_backward(x, y)
        ctx.scale = scale
        return x * y, y

    @staticmethod
    def backward(ctx, of_product, of_gate):
        x, y = ctx.saved_tensors
        return of_product * y + (of_product * x + of_gate) * y * (1 - y) * ctx.scale, None


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def broken_before_a_write(inner, x):
    y = inner(x) * x
    torch._dynamo.graph_break()
    z = y.mul_(x.sin()).cos()
    torch._dynamo.graph_break()
    return y * z


region = torch.compiler.nested_compile_region(lambda x: x.sin() * x)


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda inner, x: inner(Swish.apply(inner(x) * x, 2)[0]), id="function"),
        pytest.param(lambda inner, x: inner(Reversal.apply(inner(x) * x)), id="reversal"),
        lambda inner, x: scan(lambda c, r: (c * r.sin(), c + r), x[0].cos(), inner(x) * x)[1],
        lambda inner, x: region(inner(region(x)) * x),
        broken_before_a_write,
    ],
)
def test_functions_scans_and_writes_to_inputs(function):
    x = torch.randn(6, 2)
    model = Around(function)
    ours = ortbridge.ORTModule(copy.deepcopy(model), strict=function is not broken_before_a_write)
    with mock.patch(f"{__name__}.scan", scan_in_python):
        expected = gradients(penalty, model, x)
    assert_same(gradients(penalty, ours, x), expected, "result", **CLOSE)


def scan_in_python(step, state, rows):
    results = []
    for row in rows:
        state, result = step(state, row)
        results.append(result)
    return state, torch.stack(results)


def test_a_function_that_refuses_in_eager_refuses_here():
    class Once(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.cos())
            return x.sin()

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    def function(x):
        return Once.apply(x).square()

    x = torch.randn(4, requires_grad=True)
    with pytest.warns(UserWarning, match="no double backward"):
        first = slope(torch.compile(function, backend="ortbridge")(x), x)
    assert_same(first, slope(function(x), x), "slope", **CLOSE)
    with pytest.raises(RuntimeError, match=REFUSAL):
        first.sum().backward()


def test_a_branch_runs_in_pytorch_with_one_warning():
    def branch(inner, x):
        y = inner(x)
        if torch.compiler.is_compiling():
            return torch.cond(x.sum() > 0, torch.sin, torch.exp, (y,))
        return y.sin() if x.sum() > 0 else y.exp()

    with pytest.warns(FallbackWarning, match="cannot be traced") as caught:
        compare(penalty, Around(branch), torch.rand(6, 2), -torch.rand(6, 2), strict=False)
    assert len(caught) == 1


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.GRU(2, 3)

    def forward(self, x):
        packed = nn.utils.rnn.pack_padded_sequence(x, torch.tensor([4, 2]))
        return nn.utils.rnn.pad_packed_sequence(self.layer(packed)[0])[0]


@pytest.mark.filterwarnings("ignore::ortbridge.compiler.FallbackWarning")
def test_a_packed_sequence():
    compare(penalty, Tagger(), torch.randn(4, 2, 2), strict=False)


@pytest.mark.filterwarnings("ignore::ortbridge.compiler.FallbackWarning")
def test_a_penalty_beside_a_ctc_loss():
    def both(inner, x):
        scores = (inner(x) * x).log_softmax(1)
        return inner(x), F.ctc_loss(scores, torch.tensor([1, 1]), (6,), (2,))

    def loss(model, x):
        y, ctc = model(x)
        return slope(y, x).square().sum() + ctc

    compare(loss, Around(both), torch.randn(6, 2), strict=False)


@pytest.mark.parametrize("hooks", ["checkpoint", "save_on_cpu"])
def test_under_hooks_for_saved_tensors(hooks):
    def loss(model, x):
        if hooks == "checkpoint":
            return penalty(lambda x: checkpoint(model, x.sin(), use_reentrant=False), x)
        with torch.autograd.graph.save_on_cpu():
            y = model(x)
        return slope(y, x).square().sum()

    compare(loss, small(), torch.randn(6, 2))


def test_a_checkpoint_holds_no_input_of_a_graph_inside_it():
    model, inputs = ortbridge.ORTModule(small()), []

    def block(x):
        inputs.append(weakref.ref((inner := x.sin()).untyped_storage()))
        return model(inner)

    y = checkpoint(block, torch.randn(4, 2, requires_grad=True), use_reentrant=False)
    gc.collect()
    assert y.requires_grad
    assert inputs[0]() is None


def test_a_step_of_meta_learning():
    def after_a_step(model, x):
        weights = list(model.parameters())
        steps = torch.autograd.grad(model(x).square().mean(), weights, create_graph=True)
        return sum((w - step).square().sum() for w, step in zip(weights, steps, strict=True))

    compare(after_a_step, small(), torch.randn(6, 2))


def test_random_numbers_are_those_of_the_forward_pass():
    def noisy(x):
        attended = F.scaled_dot_product_attention(x, x, x, dropout_p=0.3)
        return F.dropout(x * x, 0.5) * torch.randn_like(x) + attended.square()

    compiled = torch.compile(noisy, backend="ortbridge", options={"strict": True})
    x = torch.randn(2, 2, 5, 4, requires_grad=True)
    y = compiled(x)
    torch.rand(3)
    before = torch.get_rng_state()
    recorded = slope(y, x)
    assert torch.equal(torch.get_rng_state(), before)
    assert_same(recorded, torch.autograd.grad(y.sum(), x)[0], "slope", **CLOSE)


def test_too_many_sizes_run_in_pytorch_with_one_warning():
    model = nn.Sequential(nn.Tanh(), nn.Linear(2, 1))
    with pytest.warns(FallbackWarning, match="more than 8 sizes") as caught:
        compare(penalty, model, *(torch.randn(n, 2) for n in range(2, 14)), strict=False)
    assert len(caught) == 1


def test_an_input_that_was_written_gives_no_wrong_value():
    compiled = torch.compile(lambda x, y: (x + y).exp(), backend="ortbridge")
    x, y = torch.randn(3, requires_grad=True), torch.randn(3)
    result = compiled(x, y)
    y.add_(1)
    with pytest.warns(UserWarning, match="written to after the call"):
        first = slope(result, x)
    assert_same(first, result, "slope")
    with pytest.raises(RuntimeError, match=REFUSAL):
        first.sum().backward()


def test_a_plain_gradient_reads_what_a_written_input_held():
    def function(y, x):
        return y.mul_(x.sin()).cos()

    x = torch.randn(3, requires_grad=True)
    found = (f(x * 2, x).sum() for f in (torch.compile(function, backend="ortbridge"), function))
    assert_same(*(torch.autograd.grad(y, x) for y in found), "gradient", **CLOSE)


def test_an_ordinary_backward_pass_lets_go_of_the_inputs():
    x = torch.randn(4, 2)
    alive, loss = weakref.ref(x), ortbridge.ORTModule(small())(x).sum()
    loss.backward()
    del x
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.func.vmap(torch.func.grad(f)),
        lambda f: lambda x: torch.func.hessian(f)(x[0]),
        lambda f: lambda x: torch.func.jacrev(f)(x[0]),
        lambda f: lambda x: torch.func.jvp(f, (x,), (x.cos(),)),
    ],
)
def test_functional_transforms_inside_a_compiled_function(transform):
    def transformed(x, weight):
        return transform(lambda row: (row @ weight).tanh().square().sum())(x)

    check(transformed, torch.randn(5, 3), torch.randn(3, 4), grad=True, **CLOSE)

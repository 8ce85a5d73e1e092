import copy
import pickle

import pytest
import torch
from torch import nn

import ortbridge
from ortbridge.optim import AdamW, AdamWMode, FusedAdam, adamw

SHAPES = [(), (0,), (5,), (33, 7), (70001,), (2, 3, 4, 5)]


def plain():
    values = [torch.randn(shape) for shape in SHAPES]
    return [*values, torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)]


def mixed():
    others = (torch.float64, torch.bfloat16, torch.complex64)
    return [torch.randn(9), torch.randn(4, 6)[:, ::2], *(torch.randn(7, dtype=d) for d in others)]


def twins(values):
    def twin(x):
        return nn.Parameter(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(x))

    return [twin(x) for x in values], [twin(x) for x in values]


def give_gradients(ours, theirs, skip=None):
    for index, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        a.grad = None if index == skip else torch.randn_like(a)
        b.grad = None if index == skip else a.grad.clone()


def groups(parameters):
    return [{"params": parameters[:3], "weight_decay": 0.0, "lr": 0.02}, {"params": parameters[3:]}]


def assert_alike(ours, theirs):
    mine, expected = ours.state_dict(), theirs.state_dict()
    assert mine["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(mine["state"], expected["state"], equal_nan=True)
    parameters = ([group["params"] for group in x.param_groups] for x in (ours, theirs))
    torch.testing.assert_close(*parameters, equal_nan=True)


@pytest.fixture
def no_fallback(monkeypatch):
    monkeypatch.delattr(adamw, "adam")
    monkeypatch.delattr(FusedAdam, "_step_in_pytorch")


def follow_pytorch(values, limit, **settings):
    ours, theirs = twins(values)
    optimizers = (
        AdamW(groups(ours), **settings, max_grad_norm=limit),
        torch.optim.AdamW(groups(theirs), **settings),
    )
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(x, 0.8) for x in optimizers]
    for step in range(5):
        give_gradients(ours, theirs, skip=step)
        before = [None if x.grad is None else x.grad.clone() for x in ours]
        norm = limit and nn.utils.clip_grad_norm_(theirs, limit)
        for stepper in (*optimizers, *schedulers):
            stepper.step()
        torch.testing.assert_close(optimizers[0].grad_norm, norm, rtol=1e-5, atol=0)
        torch.testing.assert_close([x.grad for x in ours], before, rtol=0, atol=0)
    assert_alike(*optimizers)


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("limit", [None, 50.0, 1e6])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"lr": 0.1, "amsgrad": True, "betas": (0.3, 0.6), "weight_decay": 0.2},
        {"maximize": True, "eps": 0.1, "betas": (0.0, 0.0)},
        {"fused": True},
    ],
)
def test_adamw_has_pytorchs_numbers(settings, limit):
    follow_pytorch(plain(), limit, **settings)


@pytest.mark.parametrize("limit", [None, 1.0])
def test_what_the_kernel_cannot_take_gets_pytorchs_step(limit):
    follow_pytorch(mixed(), limit, lr=0.1, amsgrad=True)


def test_a_gradient_in_another_order_or_with_a_negative_bit():
    ours, theirs = twins([torch.randn(4, 4) for _ in range(3)])
    odd = [torch.randn(4, 4).t(), torch.randn(4).expand(4, 4), torch._neg_view(torch.randn(4, 4))]
    for a, b, gradient in zip(ours, theirs, odd, strict=True):
        a.grad, b.grad = gradient, gradient.resolve_neg().contiguous()
    optimizers = AdamW(ours, max_grad_norm=1.0), torch.optim.AdamW(theirs)
    nn.utils.clip_grad_norm_(theirs, 1.0)
    for optimizer in optimizers:
        optimizer.step()
    assert_alike(*optimizers)


def test_parameters_that_share_memory_are_updated_in_turn():
    bases = [x.detach() for (x,) in twins([torch.randn(200000)])]
    ours, theirs = ([nn.Parameter(x[:150000]), nn.Parameter(x[1:150001])] for x in bases)
    give_gradients(ours, theirs)
    AdamW(ours, lr=0.5, weight_decay=1).step()
    torch.optim.AdamW(theirs, lr=0.5, weight_decay=1).step()
    torch.testing.assert_close(*bases, rtol=0, atol=0)


@pytest.mark.parametrize("limit", [None, 1.0])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_gradients_that_are_not_finite(bad, limit):
    ours, theirs = twins([torch.randn(20)])
    optimizers = (
        AdamW(ours, amsgrad=True, max_grad_norm=limit),
        torch.optim.AdamW(theirs, amsgrad=True),
    )
    for step in range(2):
        give_gradients(ours, theirs)
        ours[0].grad[step] = theirs[0].grad[step] = bad
        if limit:
            nn.utils.clip_grad_norm_(theirs, limit)
        for optimizer in optimizers:
            optimizer.step()
    assert_alike(*optimizers)


def test_state_dicts_pass_both_ways():
    ours, theirs = twins(plain())
    optimizers = [AdamW(ours), torch.optim.AdamW(theirs)]
    for _ in range(3):
        give_gradients(ours, theirs)
        for optimizer in optimizers:
            optimizer.step()
        states = [copy.deepcopy(x.state_dict()) for x in reversed(optimizers)]
        optimizers = [AdamW(ours, lr=9), torch.optim.AdamW(theirs, lr=9)]
        for optimizer, state in zip(optimizers, states, strict=True):
            optimizer.load_state_dict(state)
    assert_alike(*optimizers)


def test_a_pickle_keeps_the_settings():
    parameter = nn.Parameter(torch.ones(3))
    for optimizer in (
        AdamW([parameter], eps=1, max_grad_norm=0.1),
        FusedAdam([parameter], adam_w_mode=0, weight_decay=9),
    ):
        twin = pickle.loads(pickle.dumps(optimizer))
        give_gradients(*(x.param_groups[0]["params"] for x in (optimizer, twin)))
        optimizer.step()
        twin.step()
        assert_alike(twin, optimizer)


@pytest.mark.parametrize("kind", [AdamW, FusedAdam])
def test_closures_hooks_and_version_counters(kind):
    model, x, calls = nn.Linear(4, 20), torch.randn(3, 4, requires_grad=True), []
    torch.optim.AdamW(model.parameters())  # This wraps the base class's step in hooks too.
    optimizer = kind(model.parameters(), lr=0.1)
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    frozen = torch.compile(model, backend="ortbridge", options={"freeze": True, "strict": True})
    with torch.no_grad():
        frozen(x)
    stale = model(x).sum()
    assert optimizer.step(lambda: model(x).sum().backward() or 7) == 7
    assert calls == [1]
    with torch.no_grad():
        torch.testing.assert_close(frozen(x), model(x))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize("fused", [None, True])
def test_a_gradient_scaler(fused):
    ours, theirs = twins([torch.randn(20)])
    optimizer = AdamW(ours, eps=0.1, fused=fused, max_grad_norm=0.5)
    reference, scaler = torch.optim.AdamW(theirs, eps=0.1, fused=fused), torch.GradScaler("cpu")
    for factor in (1.0, torch.inf, 2.0):
        optimizer.zero_grad()
        scaler.scale((ours[0] * factor).square().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        if factor != torch.inf:
            theirs[0].grad = 2 * factor**2 * theirs[0].detach()
            nn.utils.clip_grad_norm_(theirs, 0.5)
            reference.step()
    assert_alike(optimizer, reference)


def test_a_compiled_step():
    ours, theirs = twins([torch.randn(5)])
    optimizers = AdamW(ours, lr=0.1, max_grad_norm=0.5), AdamW(theirs, lr=0.1, max_grad_norm=0.5)
    compiled = torch.compile(optimizers[0].step, backend="ortbridge", options={"strict": True})
    for _ in range(2):
        give_gradients(ours, theirs)
        compiled()
        optimizers[1].step()
    torch.testing.assert_close(ours, theirs)


def test_bad_settings_and_sparse_gradients():
    parameter = nn.Parameter(torch.ones(3))
    with pytest.raises(ValueError, match="max_grad_norm must be above 0"):
        AdamW([parameter], max_grad_norm=0)
    with pytest.raises(ValueError, match="AdamWMode"):
        FusedAdam([parameter], adam_w_mode=3)
    with pytest.raises(ValueError, match="betas"):
        FusedAdam([parameter], betas=(0.9, 1))
    parameter.grad = torch.ones(3).to_sparse()
    for kind in (AdamW, FusedAdam):
        with pytest.raises(RuntimeError, match="sparse gradients"):
            kind([parameter]).step()


def fused_adam_formula(p, gradients, mode, corrects, lr, betas, eps, weight_decay):
    mean = square = 0
    for step, g in enumerate(gradients, 1):
        g = g + weight_decay * p if mode == AdamWMode.ADAM_L2_REGULARIZATION else g
        mean, square = (
            betas[0] * mean + (1 - betas[0]) * g,
            betas[1] * square + (1 - betas[1]) * g**2,
        )
        first, second = (1 - beta**step if corrects else 1 for beta in betas)
        if mode == AdamWMode.ADAMW_TORCH:
            p = p - lr * weight_decay * p - lr * mean / first / ((square / second).sqrt() + eps)
        else:
            p = p - lr * second**0.5 / first * mean / (square.sqrt() + eps)
        p = p - lr * weight_decay * p if mode == AdamWMode.ADAMW_TRANSFORMERS else p
    return p


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
@pytest.mark.parametrize("corrects", [True, False])
@pytest.mark.parametrize("mode", AdamWMode)
def test_fused_adam(mode, corrects, dtype, request):
    if dtype == torch.float32:
        request.getfixturevalue("no_fallback")
    settings = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.05, "weight_decay": 0.3}
    start, gradients = torch.randn(37, dtype=dtype), torch.randn(4, 37, dtype=dtype)
    parameter = nn.Parameter(start.clone())
    optimizer = FusedAdam([parameter], bias_correction=corrects, adam_w_mode=mode, **settings)
    for parameter.grad in gradients:
        optimizer.step()
    expected = fused_adam_formula(start.double(), gradients.double(), mode, corrects, **settings)
    tolerance = 20 * torch.finfo(dtype).eps
    torch.testing.assert_close(parameter.double(), expected, rtol=0, atol=tolerance)


def test_fused_adam_has_the_old_defaults_and_state():
    parameter = nn.Parameter(torch.ones(2))
    optimizer = ortbridge.optim.FusedAdam([parameter], set_grad_none=False)
    parameter.grad = torch.ones(2)
    optimizer.step()
    state = optimizer.state_dict()
    defaults = {"lr": 1e-3, "bias_correction": True, "betas": (0.9, 0.999), "eps": 1e-6}
    assert state["param_groups"] == [defaults | {"weight_decay": 0.0, "step": 1, "params": [0]}]
    assert state["state"][0].keys() == {"exp_avg", "exp_avg_sq"}
    optimizer.zero_grad(set_to_none=False)
    assert not parameter.grad.any()
    optimizer.zero_grad()
    assert parameter.grad is None

"""What a compiled program must keep of eager's behaviour: capture, state and hand-off."""

import gc

import pytest
import torch
import torch.nn.functional as F
from conformance.closeness import require_agreement
from conformance.compiling import compiled
from torch import nn
from torch.utils.checkpoint import checkpoint


def with_gradients(function, *inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    result = function(*leaves)
    return result, torch.autograd.grad(result.float().sin().sum(), leaves)


# Capture


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_attention_has_eagers_gradients(dtype):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    inputs = torch.randn(3, 2, 2, 5, 8, dtype=dtype)
    require_agreement(with_gradients(compiled(attend), *inputs), with_gradients(attend, *inputs))


def test_a_graph_can_be_differentiated_twice():
    x = torch.randn(4, 4, requires_grad=True)
    loss = compiled(lambda x: (x @ x).tanh().square().sum())(x)
    first = torch.autograd.grad(loss, x, retain_graph=True)
    require_agreement(torch.autograd.grad(loss, x), first)
    require_agreement(first, torch.autograd.grad((x @ x).tanh().square().sum(), x))


def test_sizes_numbers_and_none_pass_through():
    def function(x, scale):
        return x * scale, x.shape[0] * 2, None, scale + 1

    ours = compiled(function, dynamic=True)
    for size, scale in [(3, 0.1), (5, 0.7), (7, -2.5)]:
        x = torch.randn(size, dtype=torch.float64)
        torch.testing.assert_close(ours(x, scale), function(x, scale), atol=0, rtol=0)


def test_numbers_read_from_tensors_and_their_assertions():
    def function(x, count):
        n = count.item()
        torch._check(n >= 1)
        torch._check(n <= 4)
        return x[:n] * 2, x * x.sum().item()

    ours, x = compiled(function, strict=False), torch.randn(4)
    for count in torch.tensor([2, 3]):
        require_agreement(ours(x, count), function(x, count))
    with pytest.raises(RuntimeError):
        ours(x, torch.tensor(9))


def test_a_view_at_a_place_read_from_a_tensor_is_a_view():
    x, cuts = torch.randn(5, 6, requires_grad=True), torch.tensor([1, 4])
    ours = compiled(lambda x, cuts: x.tensor_split(cuts, 1))(x, cuts)
    require_agreement(ours, x.tensor_split(cuts, 1))
    assert ours[1].data_ptr() == x[:, 1].data_ptr()


@torch.library.custom_op("conformance::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return 3 * x


triple.register_fake(torch.empty_like)


def test_sparse_results_and_foreign_operators_fall_back_beside_a_branch():
    def function(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x + 1,)) * 2, triple(x - 1).exp()

    with pytest.warns(UserWarning, match="ortbridge"):
        results = [compiled(function, strict=False)(x) for x in (torch.ones(3), -torch.ones(3))]
    require_agreement(results, [function(x) for x in (torch.ones(3), -torch.ones(3))])

    def lookup(weight):
        return F.embedding(torch.tensor([0, 2, 2]), weight, sparse=True) * 2

    weight = torch.randn(4, 3)
    ours = compiled(lookup, strict=False, fullgraph=False)
    require_agreement(with_gradients(ours, weight), with_gradients(lookup, weight))


def test_autocast():
    def function(x, weight):
        with torch.autocast("cpu"):
            hidden = F.gelu(F.linear(x, weight))
            return (hidden @ hidden.T).softmax(-1) + F.mse_loss(hidden, x)

    inputs = torch.randn(2, 8, 8) / 2
    require_agreement(
        with_gradients(compiled(function), *inputs),
        with_gradients(function, *inputs),
        lambda: with_gradients(function, *inputs.double()),
    )


# State


def test_writes_reach_the_callers_tensors():
    def function(cache, view, position, row):
        before = cache.sum()
        cache.index_copy_(0, position, row)
        view.mul_(2)
        return before, cache.sum(), view

    def observe(step):
        cache, base = torch.zeros(4, 3), torch.arange(12.0).view(3, 4)
        rows = [(torch.tensor([i]), torch.full((1, 3), i + 1.0)) for i in range(3)]
        results = [step(cache, base[1:, ::2], *row) for row in rows]
        return results, cache, base, results[0][2].data_ptr() - base.data_ptr()

    require_agreement(observe(compiled(function)), observe(function))


def test_inputs_that_share_memory_see_each_others_writes():
    def function(x, y):
        x.add_(1)
        return y * 2

    ours, eagers = torch.arange(6.0), torch.arange(6.0)
    results = compiled(function)(ours[:4], ours[2:]), function(eagers[:4], eagers[2:])
    require_agreement((results[0], ours), (results[1], eagers))


def test_randomness_follows_the_seed_and_moves_on():
    function = compiled(lambda x: torch.stack([F.dropout(x), torch.randn_like(x)]))
    runs = []
    for _ in range(2):
        torch.manual_seed(5)
        runs.append([function(torch.ones(64)) for _ in range(2)])
    require_agreement(runs[0], runs[1])
    assert not any(torch.equal(a, b) for a, b in zip(*runs[0], strict=True))


def noisy(x):
    return F.dropout(x, 0.5) * torch.rand_like(x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: compiled(noisy),
        lambda: compiled(lambda x: checkpoint(noisy, x, use_reentrant=False)),
        lambda: lambda x: checkpoint(compiled(noisy), x, use_reentrant=False),
        lambda: lambda x: checkpoint(compiled(noisy), x, use_reentrant=True),
    ],
    ids=["plain", "checkpoint inside", "checkpoint outside", "reentrant checkpoint outside"],
)
def test_the_backward_pass_sees_the_forward_mask(make):
    x = torch.ones(256, requires_grad=True)
    y = make()(x)
    y.sum().backward()
    assert 64 < y.count_nonzero() < 192
    require_agreement(x.grad, y)


@torch.no_grad()
def test_weights_are_live_even_through_data():
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    ours = compiled(layer)
    ours(x)
    layer.weight.data.mul_(2)
    layer.bias.data = torch.ones(4)
    require_agreement(ours(x), layer(x))


@torch.no_grad()
def test_frozen_weights_belong_to_an_instance():
    layers, x = [nn.Sequential(nn.Linear(4, 4)) for _ in range(3)], torch.randn(2, 4)
    ours = [compiled(layer, freeze=True) for layer in layers]
    require_agreement([f(x) for f in ours * 2], [f(x) for f in layers * 2])


# Hand-off

LAYOUTS = {
    "transposed": lambda x: x.transpose(1, 3),
    "sliced": lambda x: x[:, 1:, ::2],
    "expanded": lambda x: x[:1, :, :1].expand(3, -1, 2, -1),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "offset": lambda x: x[1:],
    "overlapping": lambda x: x[0].unfold(2, 3, 1),
    "negative bit": lambda x: torch.complex(x, x + 1).conj().imag,
}


def test_inputs_of_any_layout():
    def function(inputs):
        return [(x * 2, x.sum(1), x.softmax(-1), x @ x.mT) for x in inputs]

    inputs = [layout(torch.randn(2, 3, 4, 5)) for layout in LAYOUTS.values()]
    require_agreement(compiled(function)(inputs), function(inputs))


def test_a_negative_bit_is_seen_after_compiling_without_one():
    ours, x = compiled(lambda x: x + 1), torch.complex(torch.ones(3), torch.ones(3))
    require_agreement([ours(x.imag), ours(x.conj().imag)], [x.imag + 1, 1 - x.imag])


def test_outputs_own_their_memory():
    function, x = compiled(lambda x: (x + 1, x + 1, x.clone(), x * 1, torch.ones(3))), torch.ones(3)
    outputs = [*function(x), *function(x)]
    assert len({tensor.data_ptr() for tensor in [x, *outputs]}) == 11
    outputs[4].zero_()
    assert function(x)[4].tolist() == [1, 1, 1]
    del function
    torch._dynamo.reset()
    gc.collect()
    assert outputs[0].tolist() == [2, 2, 2]


def test_an_output_can_be_resized():
    result = compiled(lambda x: x + 1)(torch.ones(3))
    assert result.resize_(1000)[:3].tolist() == [2, 2, 2]

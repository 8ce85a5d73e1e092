"""Convolution, batch normalization, and what is fused into them."""

import random

import pytest
import torch
import torch.nn.functional as F
from agreement import check
from conformance.compiling import compiled
from marks import slow_but
from torch import nn

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def random_convolutions(seed, dtype, count=6):
    """A function that runs `count` convolutions of random geometry, and its arguments."""
    pick = random.Random(seed).randint
    settings, tensors = [], []
    for index in range(count):
        axes, transposed = index % 3 + 1, index % 2 == 1
        groups, depth, columns = pick(1, 3), pick(1, 3), pick(1, 3)
        kernel, stride, dilation = ([pick(1, 3) for _ in range(axes)] for _ in range(3))
        padding = [pick(0, 2) for _ in range(axes)]
        extra = [pick(0, max(s, d) - 1) * transposed for s, d in zip(stride, dilation, strict=True)]
        size = [(k - 1) * d + pick(5, 7) for k, d in zip(kernel, dilation, strict=True)]
        channels = (groups * depth, columns) if transposed else (groups * columns, depth)
        shapes = [(2, groups * depth, *size), (*channels, *kernel), (groups * columns,)]
        tensors.append([torch.randn(shape, dtype=dtype) for shape in shapes])
        settings.append((stride, padding, dilation, transposed, extra, groups))

    def convolve(tensors):
        return [torch.convolution(*t, *s) for t, s in zip(tensors, settings, strict=True)]

    return convolve, tensors


@pytest.mark.parametrize("seed", range(3))
def test_random_geometries(seed):
    record = check(*random_convolutions(seed, torch.float32), grad=True, **CLOSE)
    assert record.nodes["Conv"] == record.backward_nodes["ConvWeightGrad"] == 6


def test_float64_keeps_its_precision():
    check(*random_convolutions(3, torch.float64), grad=True, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("operator_set", ["standard"], indirect=True)
def test_definitions(dtype, operator_set):
    record = check(*random_convolutions(4, dtype), grad=True, **CLOSE)
    assert "ConvWeightGrad" not in record.backward_nodes


def test_other_dtypes_and_empty_batches():
    x, w = torch.randn(2, 3, 6, 6), torch.randn(4, 3, 3, 3)
    check(F.conv2d, (x * 2**20).long(), (w * 2**20).long())
    check(F.conv2d, x.bfloat16(), w.bfloat16(), grad=True, rtol=2e-2, atol=1e-1)
    check(F.conv2d, x[:0], w, w[:, 0, 0, 0], grad=True)


def test_operands_of_any_strides():
    def convolve(x, w):
        last = w.contiguous(memory_format=torch.channels_last)
        return (
            F.conv2d(x[:, ::2], last),
            F.conv2d(x[:, 4:].mT, w.mT),
            F.conv2d(x[0, :4], w[:, :, :2]),
        )

    check(convolve, torch.randn(2, 8, 6, 7), torch.randn(5, 4, 3, 3), grad=True, **CLOSE)


def test_time_batch_channels():
    check(torch.conv_tbc, torch.randn(7, 2, 3), torch.randn(3, 3, 4), torch.randn(4), 1, grad=True)


@pytest.mark.parametrize(("channels", "size"), [(64, 24), (160, 8)])
def test_winograd_errs_a_small_multiple_of_eager(channels, size):
    def results(function, dtype):
        leaves = [t.to(dtype).requires_grad_() for t in (x, w)]
        y = function(*leaves, padding=1)
        return y, *torch.autograd.grad(y, leaves, dy.to(dtype))

    x, dy = torch.randn(2, 4, channels, size, size)
    w = torch.randn(channels, channels, 3, 3)
    compiled = torch.compile(
        lambda x, w, padding: F.conv2d(x, w, padding=padding),
        backend="ortbridge",
        options={"strict": True},
    )
    for ours, eager, exact in zip(
        results(compiled, torch.float32),
        results(F.conv2d, torch.float32),
        results(F.conv2d, torch.float64),
        strict=True,
    ):
        assert (ours - exact).norm() < 8 * (eager - exact).norm()


def normalized(layer):
    norm = nn.BatchNorm2d(layer.out_channels)
    for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    return nn.Sequential(layer, norm)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(normalized(nn.Conv2d(3, 8, 3)), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.depthwise = normalized(nn.Conv2d(8, 8, 3, 2, groups=8, bias=False))
        self.up = normalized(nn.ConvTranspose2d(8, 6, 2, 2, groups=2))
        self.shortcut = nn.Conv2d(8, 6, 1)

    def forward(self, x):
        x = self.stem(x)
        y = F.relu6(self.depthwise(F.pad(x, (0, 1, 0, 1))))
        return F.relu(self.up(y) + self.shortcut(x))


def test_frozen_network_is_only_convolutions():
    record = check(Block().eval(), torch.randn(2, 3, 14, 14), freeze=True, **CLOSE)
    # The one Pointwise node gives the result PyTorch's order.
    assert record.nodes == {"Conv": 4, "MaxPool": 1, "Pointwise": 1}
    assert record.prologue_nodes["PackFilter"] == 4


def test_bfloat16_network_rounds_inside_its_convolutions():
    model, x = Block().eval().bfloat16(), torch.randn(2, 3, 14, 14).bfloat16()
    record = check(model, x, freeze=True, rtol=3e-2, atol=3e-2)
    # They convert the input, the pool's result and the output.
    assert record.nodes["Pointwise"] <= 3


def small_integers(*shape):
    """Products and sums of these are exact in float32, in any order."""
    return torch.randint(-3, 4, shape).float()


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(("inputs", "groups", "stride"), [(3, 1, 2), (20, 1, 2), (27, 3, 1)])
def test_autocast_rounds_where_eager_does(batch, inputs, groups, stride):
    def step(x, w, slope):
        with torch.autocast("cpu"):
            y = F.conv2d(x, w, None, stride, 1, 1, groups)
        return F.max_pool2d(y * 1.7, 2) * slope

    x, w = small_integers(batch, inputs, 8, 28), small_integers(18, inputs // groups, 3, 3) * 7
    check(step, x, w, torch.tensor(3.0), rtol=0, atol=0)
    record = check(step, x, w, torch.tensor(3.0), grad=True, rtol=2e-2, atol=8)
    assert record.backward_nodes["ConvWeightGrad"] == 1


def test_a_filters_gradient_is_rounded_as_it_is_written():
    def step(x, w):
        with torch.autocast("cpu"):
            return F.conv2d(x.detach(), w)

    x = torch.randn(2, 4, 5, 5).to(memory_format=torch.channels_last)
    w = torch.randn(4, 4, 3, 3, requires_grad=True)
    (gradient,) = torch.autograd.grad(compiled(step)(x, w).sum(), w)
    assert torch.equal(gradient, gradient.bfloat16().float())
    # On a processor without bfloat16 kernels, eager also rounds after each image.
    (exact,) = torch.autograd.grad(F.conv2d(x.bfloat16().double(), w.double()).sum(), w)
    torch.testing.assert_close(gradient, exact, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize(
    "activation",
    slow_but([nn.SiLU, nn.Hardswish, nn.GELU, nn.LeakyReLU, nn.ReLU], nn.SiLU, nn.ReLU),
)
def test_live_batch_norm_and_any_activation_join_the_convolution(activation):
    layers = [
        nn.Conv2d(3, 32, 3, 2, 1),
        nn.Conv2d(32, 32, 3, 1, 1),
        nn.Conv2d(32, 32, 5, 2, 2, groups=32),
        nn.ConvTranspose2d(32, 20, 2, 2),
    ]
    model = nn.Sequential(*(part for one in layers for part in (normalized(one), activation())))
    model = model.eval().to(memory_format=torch.channels_last)
    x = torch.randn(2, 3, 60, 76).to(memory_format=torch.channels_last)
    # What is left works out each norm's scale and shift.
    assert check(model, x, **CLOSE).nodes["Pointwise"] <= len(layers)
    assert check(model, x, freeze=True, **CLOSE).nodes == {"Conv": len(layers)}
    check(model, x, then=[(x[:, :, :9, :31],)], dynamic=True, **CLOSE)


def test_an_epilogue_keeps_a_result_that_others_read():
    def function(x, w, other):
        y = F.conv2d(x, w, padding=1)
        return F.silu(y) * other, y.sum(), F.conv2d(y, w) * other[:, :1, :1, :1]

    x, other = torch.randn(2, 2, 16, 9, 9).unbind()
    x, other = (one.contiguous(memory_format=torch.channels_last) for one in (x, other))
    check(function, x, torch.randn(16, 16, 3, 3) / 12, other, grad=True, **CLOSE)


def test_a_rounding_that_the_program_asks_for_is_kept():
    x, w = torch.full((1, 1, 2, 2), 1.001), torch.ones(1, 1, 1, 1)
    check(lambda x, w: (F.conv2d(x, w).bfloat16() - 1).float(), x, w, rtol=0, atol=0)
    check(lambda x, w: F.conv2d(x, w).float() + 0.001, x.bfloat16(), w.bfloat16())


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
def test_network_of_changing_sizes(training):
    first, second = torch.randn(2, 3, 14, 18), torch.randn(5, 3, 22, 10)
    record = check(
        Block().train(training), first, then=[(second,)], dynamic=True, grad=True, **CLOSE
    )
    assert len(record.graphs) == 2


@pytest.mark.parametrize("operator_set", ["standard"], indirect=True)
def test_network_by_definitions(operator_set):
    first, second = torch.randn(2, 3, 14, 18), torch.randn(5, 3, 22, 10)
    check(Block(), first, then=[(second,)], dynamic=True, grad=True, **CLOSE)


def test_gradients_of_relu_and_of_a_shortcut_join_the_convolution():
    def block(x, w):
        x = F.conv2d(x, w, padding=1).relu()
        return F.conv2d(F.hardtanh(F.conv2d(x, w, padding=1)), w, padding=1) + x

    x, w = torch.randn(2, 4, 5, 5), torch.randn(4, 4, 3, 3) / 4
    x = x.contiguous(memory_format=torch.channels_last)
    # The one Pointwise node adds up the weight's gradients.
    assert check(block, x, w, grad=True, **CLOSE).backward_nodes["Pointwise"] == 1


def test_pixels_are_shuffled_without_leaving_channels_last():
    first, second, third = (nn.Conv2d(*channels, 1) for channels in ((16, 72), (8, 9), (36, 16)))
    model = nn.Sequential(first, nn.PixelShuffle(3), second, nn.PixelUnshuffle(2), third)
    x = torch.randn(2, 16, 4, 6).contiguous(memory_format=torch.channels_last)
    assert check(model, x, grad=True, **CLOSE).nodes["Pointwise"] == 2
    check(model, x.contiguous(), then=[(torch.randn(3, 16, 2, 8),)], dynamic=True, **CLOSE)


def test_fused_clamp_passes_nan():
    x = torch.randn(1, 2, 4, 4)
    x[0, 0, 0, 0] = torch.nan
    check(lambda x, w: F.conv2d(x, w).clamp(-1, 1), x, torch.randn(3, 2, 2, 2))


class Norms(nn.Module):
    def __init__(self):
        super().__init__()
        self.flat = nn.BatchNorm1d(3, momentum=0.3)
        self.plain = nn.BatchNorm3d(3, affine=False, track_running_stats=False)
        self.instance = nn.InstanceNorm3d(3, affine=True, track_running_stats=True)

    def forward(self, x):
        return self.flat(x[:, :, 0, 0, 0]), self.plain(x), self.instance(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_norms_update_their_statistics(dtype):
    x = torch.randn(6, 3, 2, 4, 5, dtype=dtype)
    tolerance = 1e-4 if dtype == torch.float32 else 1e-11
    check(Norms().to(dtype), x, then=[(x + 1,)], grad=True, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("groups", [1, 4])
def test_padding_by_hand_is_never_stored_in_training(operator_set, groups):
    def function(x, weight):
        return F.conv2d(F.pad(x.sin(), (0, 1, 2, 1)), weight, stride=2, groups=groups)

    x, weight = torch.randn(2, 4, 9, 8), torch.randn(4, 4 // groups, 3, 3)
    record = check(function, x, weight, grad=True, rtol=1e-4, atol=1e-4)
    assert record.nodes["Concat"] == record.backward_nodes["Concat"] == 0


@pytest.mark.parametrize("seed", slow_but(range(8), 0, 1))
def test_the_gradient_of_padding_by_hand_joins_the_convolution(seed):
    pick = random.Random(seed)
    pads, stride = [pick.randint(0, 4) for _ in range(4)], pick.randint(1, 3)
    groups = [1, 16][seed % 2]

    def function(x, weight):
        return F.conv2d(F.pad(x.relu(), pads), weight, stride=stride, groups=groups)

    x = torch.randn(2, 16, 9, 20).contiguous(memory_format=torch.channels_last)
    record = check(function, x, torch.randn(16, 16 // groups, 3, 3), grad=True, **CLOSE)
    assert record.backward_nodes["Pointwise"] == 0


@pytest.mark.parametrize("activation", slow_but([nn.SiLU, nn.GELU, nn.Hardswish], nn.SiLU))
def test_a_batch_norms_result_is_not_saved_for_its_activation(activation):
    model = nn.Sequential(
        nn.Conv2d(3, 48, 1), nn.BatchNorm2d(48), activation(), nn.Conv2d(48, 2, 1)
    )
    nn.init.normal_(model[1].bias)
    x, saved = torch.randn(3, 3, 9, 7), []
    check(model, x, grad=True, **CLOSE)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        compiled(model)(x)
    assert [tensor.numel() for tensor in saved].count(3 * 48 * 9 * 7) == 2


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: torch.nn.Conv3d(8, 8, 3, padding=1), (1, 8, 7, 7, 26)),
        (lambda: torch.nn.Conv2d(17, 7, (2, 4), padding=(0, 3)), (2, 17, 20, 31)),
        (lambda: torch.nn.ConvTranspose2d(8, 6, 3, padding=3), (3, 8, 24, 24)),
        (lambda: torch.nn.Conv1d(13, 5, 5), (2, 13, 604)),
    ],
)
def test_narrow_layers_on_large_images(layer, shape):
    model, x = layer(), torch.randn(shape)
    check(model, x, grad=True, rtol=1e-4, atol=1e-3)
    outlier = x.clone()
    outlier.view(-1)[x.numel() // 2 + 101] = torch.inf
    with torch.no_grad():
        check(lambda x: model(x).relu(), x, then=[(outlier,)], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("taps", "padding", "dilation"), [(4, 3, 1), (3, 0, 2), (1, 0, 1)])
def test_a_few_taps_on_each_channel_of_an_input_need_no_transposes(taps, padding, dilation):
    layer = nn.Conv1d(5, 5, taps, padding=padding, dilation=dilation, groups=5, bias=taps != 3)
    record = check(layer, torch.randn(2, 5, 70), grad=True, rtol=1e-4, atol=1e-4)
    assert "Conv" not in record.nodes

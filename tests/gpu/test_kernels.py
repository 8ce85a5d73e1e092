"""The generated kernels against eager. `make test` runs their source on the host."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from agreement import check
from conformance.compiling import compiled
from marks import slow_but
from torch import nn

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.mark.parametrize("dtype", slow_but(FLOATS[:3], FLOATS[0]))
def test_functions_of_floats(gpu, dtype):
    unary = "neg abs floor ceil round trunc sqrt rsqrt exp expm1 log log1p sin cos tan asin acos"
    unary += " atan sinh cosh tanh asinh acosh atanh erf erfc sigmoid"
    functions = [getattr(torch, name) for name in unary.split()]
    binary = [torch.div, torch.fmod, torch.remainder, torch.pow, torch.maximum, torch.minimum]
    binary += [torch.atan2, torch.copysign, torch.eq, torch.lt, torch.le]
    numbers = [0.0, -0.0, 0.3, -0.7, 1, -1, 2.5, -3.5, 20, math.inf, -math.inf, math.nan]
    x = torch.tensor(numbers, dtype=dtype, device=gpu)
    check(lambda x, y: [f(x) for f in functions] + [f(x, y) for f in binary], x, x[:, None])


@pytest.mark.parametrize("dtype", slow_but(INTEGERS, torch.int64, torch.uint8))
def test_functions_of_integers(gpu, dtype):
    def function(x, y, places):
        arithmetic = [-x, x.abs(), x + y, x - y, x * y, x // y, x % y, x.fmod(y), x**places]
        return [*arithmetic, ~x, x & y, x | y, x ^ y, x << places, x >> places, x.maximum(y)]

    limits = torch.iinfo(dtype)
    x = torch.tensor([limits.min + 1, limits.max, 0, 1, 7, 100, 3, 2], dtype=dtype, device=gpu)
    y = torch.tensor([[1], [3], [-2], [-1]], device=gpu).to(dtype)
    check(function, x, y, torch.tensor([[0], [1], [5]], dtype=dtype, device=gpu))


def test_casts_between_all_dtypes(gpu):
    dtypes = [*FLOATS, *INTEGERS, torch.bool]
    x = torch.tensor([0, 0.4, 1, 1.00390625, 1.01171875, 2.5, 77.7, 127], device=gpu)
    check(lambda *given: [y.to(t) for y in given for t in dtypes], *[x.to(t) for t in dtypes])


def test_any_byte_but_zero_is_true(gpu):
    flags = torch.tensor([0, 1, 2, 255], dtype=torch.uint8, device=gpu).view(torch.bool)
    total, count = compiled(lambda x: (x.sum(), (x & ~x.flip(0)).sum()))(flags)
    assert (total.item(), count.item()) == (3, 1)


def laid_out_at_random(rng, shape, dtype, device):
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.4 else range(len(shape))
    order, skipped = list(order), rng.choice([0, 0, 1, 8])
    sizes = [1 if rng.random() < 0.15 else shape[d] for d in order]
    whole = torch.randn(*sizes[:-1], sizes[-1] + skipped, device=device).to(dtype)
    return whole[..., skipped:].permute([order.index(d) for d in range(len(shape))]).expand(shape)


@pytest.mark.parametrize("seed", range(10))
def test_reductions_of_random_layouts(gpu, seed):
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 3, 8, 17, 40]) for _ in range(rng.randint(1, 3))]
    shape.insert(rng.randint(0, len(shape)), rng.choice([6, 24, 129]))
    axes = rng.sample(range(len(shape)), rng.randint(1, len(shape)))
    x, y = (laid_out_at_random(rng, shape, rng.choice(FLOATS[::2]), gpu) for _ in range(2))

    def function(x, y):
        z = x.float() * 2 + y
        spread = z - z.mean(axes, keepdim=True)
        return z.sum(axes), spread.amax(axes), z.var(axes, correction=0), z.min(axes[0]), spread

    check(function, x, y, strides=False, **CLOSE)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((40000,), 0), ((2, 20001), 1), ((3000, 24), 0), ((2500, 3), 0), ((40, 3, 400), (0, 2))],
)
def test_blocks_share_a_long_reduction(gpu, shape, axes):
    x = torch.randn(shape, device=gpu) + 1000
    first = axes if isinstance(axes, int) else axes[0]
    check(lambda x: (x.mean(axes) * 2, x.std(axes), x.argmax(first)), x, **CLOSE)


def test_nan_wins_and_the_first_of_equals(gpu):
    x = torch.zeros(3, 200, device=gpu)
    x[1, [150, 70]], x[2] = math.nan, -math.inf
    check(lambda x: (x.max(1), x.argmin(1), x.amin(1), x.argmax(), x.long().max()), x.nan_to_num())
    check(lambda x: (x.max(1), x.argmin(1), x.amin(1), x.argmax()), x)


def test_empty_tensors_and_many_dimensions(gpu):
    x, y = torch.randn(0, 3, device=gpu), torch.randn([2] * 9, device=gpu)
    check(lambda x: (x + 1, x.sum(0), x.mean(0), x.sum(1), x.prod(), x.t() @ x), x)
    check(lambda y: (y.permute(8, 7, 6, 5, 4, 3, 2, 1, 0) + y).sum((1, 4, 7)), y, strides=False)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("width", [7, 96, 13000])
def test_a_norm_is_one_kernel_with_all_around_it(gpu, width, dynamic):
    def function(x, residual, weight, bias):
        return F.layer_norm(x.float() + residual, x.shape[-1:], weight, bias).tanh()

    def arguments(rows):
        sizes = [(rows, 2, width), (rows, 2, width), (width,), (width,)]
        return [torch.randn(size, device=gpu) + 100 * (i == 1) for i, size in enumerate(sizes)]

    then = [arguments(5)] if dynamic else []
    record = check(function, *arguments(3), grad=True, dynamic=dynamic, then=then, atol=1e-3)
    assert record.nodes == {"Pointwise": 1}


def test_a_norms_gradient_sums_its_columns_as_it_walks_the_rows(gpu):
    x = torch.randn(2100, 128, device=gpu)
    record = check(nn.LayerNorm(128).to(gpu), x, grad=True, rtol=1e-4, atol=1e-3)
    programs = [text for _, text in record.graphs[1].partitions[0].programs]
    assert [text.count("partial") for text in programs] == [2, 0]


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_softmax(gpu, axis):
    x = torch.randn(5, 12, 33, device=gpu) * 30
    record = check(lambda x: (x * 0.3).softmax(axis), x, grad=True, **CLOSE)
    assert (record.nodes, record.backward_nodes) == ({"Pointwise": 1}, {"Pointwise": 1})
    check(lambda x: x.log_softmax(axis), x, grad=True, **CLOSE)


@pytest.mark.parametrize("classes", [10, 13001])
def test_cross_entropy(gpu, classes):
    target = torch.tensor([3, -100, classes - 1, 0], device=gpu)
    logits = torch.randn(4, classes, device=gpu)
    logits[0, 5] = -math.inf
    check(lambda *a: F.cross_entropy(*a), logits, target, grad=True)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_batch_norm(gpu, layout):
    model = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU()).to(gpu)
    x = (torch.randn(6, 8, 20, 20, device=gpu) + 30).contiguous(memory_format=layout)
    check(model, x, grad=True, then=[(x * 2,)], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("length", [1025, 13003])
def test_rows_of_an_odd_length_that_start_on_a_vector(gpu, length):
    def sums(x):
        return x[:, :length].float().sum(1), x[:, :length].argmin(1), x[0, :length] * 2

    x = torch.randn(3, length + 8 - length % 8, device=gpu).bfloat16()
    x[:, length:] = math.nan
    check(sums, x)
    record = check(lambda x: F.pad(x[:, :length].softmax(1), (0, 16 - length % 8)), x)
    assert record.nodes == {"Pointwise": 1}
    check(lambda x: (torch._assert_async(x[:, :length].isfinite().all()), x + 1), x)


@pytest.mark.parametrize(
    ("channels", "window"),
    [(8, (3, 2, 1)), (3, ((2, 3), (1, 2), (1, 0), (2, 1))), (12, (3, 2, 0, 1, True))],
)
def test_max_pools_of_16_bit_images(gpu, channels, window):
    x = torch.randn(2, channels, 10, 9, device=gpu).bfloat16()
    x[0, 0, :4], x[1, 1, 3, 3] = 0, math.nan
    record = check(lambda x: F.max_pool2d(x, *window), x, grad=True, rtol=0.02, atol=0.02)
    assert (record.nodes["MaxPool2d"], record.backward_nodes["MaxPool2dGrad"]) == (1, 1)


def test_dropout_is_one_kernel_with_the_bits_of_the_cpu(gpu):
    x, seed = torch.randn(30, 40, device=gpu), torch.tensor(-(3 << 40) + 5, device=gpu)
    record = check(
        lambda x, seed: torch.ops.ortbridge.dropout(x.t(), seed, 0.3), x, seed, grad=True
    )
    assert (record.nodes, record.backward_nodes) == ({"Pointwise": 1}, {"Pointwise": 1})


def test_gathers_and_scatters(gpu):
    def function(x, i):
        read = x[i], x[:, i, i], x.gather(1, i.abs().expand(4, -1)[..., None]), x.flip(0, 2)
        written = (
            x.index_add(0, i.abs(), x[:3]),
            x.index_fill(1, i, 2),
            x.index_put((i,), x[0], True),
        )
        return read, written, F.embedding(i.abs(), x[0]), torch.arange(9, device=x.device)[i]

    check(
        function, torch.randn(4, 5, 6, device=gpu), torch.tensor([3, -2, 0], device=gpu), grad=True
    )


def test_inputs_are_written_in_place(gpu):
    def function(x, y):
        x[1:] = x[:-1].clone()
        y.t().add_(torch.cat([x[:, :2], x[:, 3:] * 2], 1))

    check(function, torch.randn(5, 4, device=gpu), torch.randn(6, 5, device=gpu)[::2])


def test_a_size_that_depends_on_the_data_parts_the_graph(gpu):
    def function(x):
        return x[x > 0] * 2, x.nonzero(), x[: x.gt(0).sum().item()].sum()

    x = torch.randn(20, device=gpu)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        record = check(function, x, then=[(-x,), (x * 0,)])
    assert {left.reason for left in record.graphs[0].leftovers} == {"needs a value on the host"}

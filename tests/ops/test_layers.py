"""The layers of torch.nn against eager, forward and backward."""

import copy

import pytest
import torch
from conformance.closeness import require_agreement
from torch import nn
from torch.utils._pytree import tree_leaves

ACTIVATIONS = """
CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid Mish PReLU ReLU
ReLU6 SELU SiLU Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink Softmax2d
"""
DISTANCES = "L1Loss MSELoss HuberLoss SmoothL1Loss BCEWithLogitsLoss PoissonNLLLoss"


def reals(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def by_rank(*makers):
    """Each maker gives a layer for 1, 2 and 3 spatial dimensions, from its name and arguments."""
    return [
        (getattr(nn, f"{name}{rank}d")(*args, **kwargs), reals((2, 4, *(7, 6, 5)[:rank])))
        for name, args, kwargs in makers
        for rank in (1, 2, 3)
    ]


def activations():
    return [(getattr(nn, name)(), reals((2, 3, 4))) for name in ACTIVATIONS.split()]


def convolutions():
    return by_rank(
        ("Conv", (4, 6, 3), {"stride": 2, "padding": 1, "groups": 2}),
        ("Conv", (4, 2, 2), {"dilation": 2, "padding": "same", "padding_mode": "reflect"}),
        ("ConvTranspose", (4, 6, 3), {"stride": 2, "output_padding": 1, "groups": 2}),
    )


def pools():
    return by_rank(
        ("MaxPool", (3, 2, 1), {"ceil_mode": True}),
        ("AvgPool", (3, 2, 1), {"count_include_pad": False}),
        ("LPPool", (2, 2), {}),
        ("AdaptiveAvgPool", (3,), {}),
        ("AdaptiveMaxPool", (3,), {}),
    )


def pads():
    kinds = ("ReflectionPad", "ReplicationPad", "CircularPad", "ZeroPad")
    return by_rank(*[(name, (2,), {}) for name in kinds])


def norms():
    others = [nn.LayerNorm(6), nn.RMSNorm(6), nn.GroupNorm(2, 4), nn.LocalResponseNorm(2)]
    return [(layer, reals((2, 4, 6))) for layer in others] + by_rank(
        ("BatchNorm", (4,), {}),
        ("InstanceNorm", (4,), {"affine": True, "track_running_stats": True}),
    )


def rearrangements():
    layers = [
        *(nn.Upsample(scale_factor=1.5, mode=m) for m in ("nearest", "bilinear", "bicubic")),
        *(nn.PixelShuffle(2), nn.PixelUnshuffle(2), nn.ChannelShuffle(2), nn.Flatten()),
        nn.Sequential(nn.Unfold(2), nn.Fold(6, 2)),
    ]
    return [(layer, reals((2, 4, 6, 6))) for layer in layers]


def lookups():
    tokens = torch.randint(9, (3, 4))
    return [
        (nn.Embedding(9, 4, padding_idx=1), [tokens]),
        *((nn.EmbeddingBag(9, 4, mode=mode), [tokens]) for mode in ("sum", "mean", "max")),
    ]


def cells():
    layers = [nn.Linear(4, 3), nn.RNNCell(4, 3), nn.GRUCell(4, 3), nn.LSTMCell(4, 3)]
    pairs = [nn.Bilinear(4, 4, 3), nn.CosineSimilarity(), nn.PairwiseDistance()]
    return [(layer, reals((2, 4))) for layer in layers] + [
        (layer, reals((2, 4), (2, 4))) for layer in pairs
    ]


def transformers():
    return [
        (nn.MultiheadAttention(8, 2, add_bias_kv=True), reals((3, 2, 8), (5, 2, 8), (5, 2, 8))),
        (nn.Transformer(8, 2, 1, 1, 16, 0.0, batch_first=True), reals((2, 5, 8), (2, 3, 8))),
    ]


def losses():
    classes = torch.tensor([0, 3, 1])
    of_classes = [nn.CrossEntropyLoss(label_smoothing=0.1), nn.NLLLoss(), nn.MultiMarginLoss()]
    return [
        *((getattr(nn, name)(), reals((3, 4), (3, 4))) for name in DISTANCES.split()),
        *((loss, [*reals((3, 4)), classes]) for loss in of_classes),
        (nn.SoftMarginLoss(), [*reals((3, 4)), torch.randn(3, 4).sign()]),
        (nn.TripletMarginLoss(), reals((3, 4), (3, 4), (3, 4))),
        (nn.KLDivLoss(reduction="batchmean", log_target=True), reals((3, 4), (3, 4))),
    ]


def apply_each(pairs):
    return [layer(*inputs) for layer, inputs in pairs]


def observe(function, pairs):
    pairs = copy.deepcopy(pairs)
    outputs = tree_leaves(function(pairs))
    sum(x.sin().sum() for x in outputs).backward()
    leaves = [x for layer, inputs in pairs for x in (*layer.parameters(), *inputs)]
    gradients = [x.grad for x in leaves if isinstance(x, torch.Tensor)]
    return outputs, gradients, [list(layer.buffers()) for layer, _ in pairs]


SLOW = (convolutions, pools, pads, norms, rearrangements, lookups, transformers, losses)


@pytest.mark.parametrize(
    "family", [activations, cells, *(pytest.param(f, marks=pytest.mark.slow) for f in SLOW)]
)
def test_outputs_gradients_and_buffers(family):
    pairs = family()
    compiled = torch.compile(
        apply_each, backend="ortbridge", fullgraph=True, options={"strict": True}
    )
    require_agreement(observe(compiled, pairs), observe(apply_each, pairs), normwise=True)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(layer):
    pairs = [(layer(4, 3), reals((5, 2, 4)))]
    compiled = torch.compile(apply_each, backend="ortbridge")
    require_agreement(observe(compiled, pairs), observe(apply_each, pairs))

"""The losses whose kernel gives the gradient too."""

import pytest
import torch
import torch.nn.functional as F
from agreement import check
from torch import nn

CLOSE = {"rtol": 1e-4, "atol": 2e-5}


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("padded", [True, False])
def test_ctc_loss(reduction, padded):
    steps, lengths = torch.tensor([30, 17, 9, 1]), torch.tensor([11, 5, 0, 1])
    targets = torch.randint(1, 4, (4, 12) if padded else (17,), dtype=torch.int32)
    loss = nn.CTCLoss(reduction=reduction)
    record = check(
        lambda x, *rest: loss(x.log_softmax(-1), *rest),
        *(torch.randn(30, 4, 6), targets, steps, lengths),
        grad=True,
        **CLOSE,
    )
    assert record.nodes["CtcLoss"] == 1


@pytest.mark.parametrize("zero_infinity", [True, False])
def test_ctc_loss_of_a_text_that_is_too_long(zero_infinity):
    def loss(x, targets):
        return F.ctc_loss(x.log_softmax(-1), targets, (3, 5), (4, 2), 2, "none", zero_infinity)

    check(loss, torch.randn(5, 2, 3), torch.randint(2, (2, 4)), grad=True, **CLOSE)


def test_ctc_loss_of_one_sequence_and_of_any_length():
    def arguments(steps):
        return (
            torch.randn(steps, 5),
            torch.randint(1, 5, (3,)),
            torch.tensor(steps),
            torch.tensor(3),
        )

    def loss(x, *rest):
        return F.ctc_loss(x.log_softmax(-1), *rest, reduction="none")

    assert len(check(loss, *arguments(9), then=[arguments(20)], dynamic=True, **CLOSE).graphs) == 1


def test_ctc_loss_names_a_length_that_does_not_fit():
    compiled = torch.compile(lambda *given: F.ctc_loss(*given), backend="ortbridge")
    with pytest.raises(RuntimeError, match="input length of 9 does not fit 5 steps"):
        compiled(torch.randn(5, 1, 3), torch.tensor([[1]]), torch.tensor([9]), torch.tensor([1]))


class Head(nn.Module):
    def __init__(self, loss, bias=True):
        super().__init__()
        self.layer, self.loss = nn.Linear(8, 16_400, bias), loss

    def forward(self, x, target):
        return self.loss(self.layer(x), target)


def flat(logits, target):
    return F.cross_entropy(logits.float().view(-1, logits.shape[-1]), target.view(-1))


def shifted(logits, target):
    logits = logits[..., :-1, :].contiguous().flatten(0, 1)
    return nn.CrossEntropyLoss(reduction="sum")(logits, target[:, 1:].flatten()) / 100


def batch(length=300):
    target = torch.randint(16_400, (2, length))
    return torch.randn(2, length, 8), target.masked_fill(target % 9 == 0, -100)


@pytest.mark.parametrize(("loss", "bias"), [(flat, True), (shifted, False)])
def test_logits_that_only_the_loss_reads_are_never_whole(loss, bias):
    x, target = batch()
    then = [(x, torch.full_like(target, -100)), batch(280)]
    record = check(Head(loss, bias), x, target, then=then, grad=True, **CLOSE)
    assert record.nodes["LinearCrossEntropy"] == 2
    assert not record.nodes["Gemm"] + record.backward_nodes["Gemm"]


def test_a_frozen_output_layer_and_no_gradient():
    head = Head(flat).requires_grad_(False)
    assert check(head, *batch(), grad=True, **CLOSE).nodes["LinearCrossEntropy"] == 1
    assert check(head, *batch(), **CLOSE).nodes["LinearCrossEntropy"] == 1


def test_logits_that_are_returned_stay():
    record = check(Head(lambda logits, target: (flat(logits, target), logits)), *batch(), **CLOSE)
    assert not record.nodes["LinearCrossEntropy"]

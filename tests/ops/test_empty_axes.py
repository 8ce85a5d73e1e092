import pytest
import torch
import torch.nn.functional as F
from agreement import check
from conformance.compiling import compiled


@pytest.mark.parametrize("shape", [(0, 3, 7, 7), (1, 0, 7, 7), (2, 0, 7)])
def test_convolutions(shape):
    convolve = F.conv2d if len(shape) == 4 else F.conv1d
    weight = torch.randn(3, shape[1], *[3] * (len(shape) - 2))
    check(lambda *a: convolve(*a), torch.randn(shape), weight, torch.randn(3), grad=True)


@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (2, 3, 0, 4)])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_losses(shape, reduction):
    by_value = F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.soft_margin_loss, F.l1_loss

    def losses(x, y, classes):
        return (
            [loss(x, y.detach(), reduction=reduction) for loss in by_value],
            [loss(x, classes, reduction=reduction) for loss in (F.cross_entropy, F.nll_loss)],
        )

    ignored = torch.full(shape[:1] + shape[2:], -100)
    check(losses, torch.randn(shape), torch.randn(shape), ignored, grad=True)


def test_a_target_among_no_classes_raises():
    with pytest.raises(RuntimeError, match="out of bounds"):
        compiled(lambda x, y: F.nll_loss(x, y))(torch.randn(2, 0), torch.zeros(2).long())

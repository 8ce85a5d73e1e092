"""A true bool may be any byte but 0, as Pillow's 1-bit images and `view(torch.bool)` give."""

import torch
import torch.nn.functional as F
from conformance.compiling import compiled


def everything_of(a, b, x, i):
    sums = a.sum(), a.sum(0), a.count_nonzero(), a.cumsum(1), a.cumprod(1), a.prod(1)
    casts = a.float(), a.long(), a.to(torch.uint8), a.bfloat16(), a * x, torch.where(a, x, 0)
    logic = a == b, a != b, a < b, a <= b, a & b, a | b, a ^ b, ~a, a + b, a * b, a.maximum(b)
    extremes = a.amax(1) == b[:, 0], a.amin(0), a.any(1), a.all(0), a.max(1), a.cummax(1)
    moves = a.flip(0), torch.cat([a, b]).sum(0), a.tril().sum(), a.gather(0, i).sum()
    writes = a.scatter_add(0, i, b), a.scatter_reduce(0, i, b, "prod"), x.masked_scatter(a, x)
    keys = x.t()[None, None]
    attended = F.scaled_dot_product_attention(x[None, None, :, :6], keys, keys, a)
    return sums, casts, logic, extremes, moves, writes, a.sort(dim=1, stable=True), attended


def test_any_byte_but_zero_is_true(operator_set):
    flags, x, i = torch.rand(2, 6, 70) < 0.5, torch.randn(6, 70), torch.randint(6, (6, 70))
    odd = (flags * 2 ** torch.randint(8, flags.shape)).to(torch.uint8).view(torch.bool)
    ours, eagers = compiled(everything_of)(*odd, x, i), everything_of(*flags, x, i)
    as_numbers = torch.utils._pytree.tree_map(torch.Tensor.double, (ours, eagers))
    torch.testing.assert_close(*as_numbers, rtol=0, atol=1e-5)

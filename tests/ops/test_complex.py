"""Complex tensors and Fourier transforms."""

import random

import pytest
import torch
from agreement import assert_same, check
from exported import FORMS, check_export, nodes_of, run, session_for
from marks import slow_but
from torch import nn

import ortbridge
from ortbridge.compiler import FallbackWarning

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def complexes(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


class Spectral(nn.Module):
    """A layer of a Fourier neural operator, with complex weights."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(complexes(3, 5, 4, 3) / 3)

    def forward(self, x):
        modes = torch.fft.rfft2(x)
        kept = modes.new_zeros(x.shape[0], 5, *modes.shape[2:])
        kept[:, :, :4, :3] = torch.einsum("bixy,ioxy->boxy", modes[:, :, :4, :3], self.weight)
        return torch.fft.irfft2(kept, s=x.shape[-2:])


def rotary(x, angles):
    pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)


def spectrogram(sound):
    return torch.stft(sound, 50, 20, window=torch.hann_window(50), return_complex=True).abs()


ARITHMETIC = {
    "sums": lambda a, b: torch.add(a, b, alpha=2j) - 3 + (1 - 2j - b).sum(0),
    "products": lambda a, b: a * b.conj() / (b + 3) * a.real,
    "powers": lambda a, b: a**2 + a**-1 + a**0.3 + a**b + 2**b,
    "polar": lambda a, b: torch.polar(a.abs(), b.angle()) + a.sgn(),
    "matmul": lambda a, b: a @ b.mH + torch.vdot(a[0], b[1]),
    "moves": lambda a, b: torch.cat([a.T.flip(0), b.reshape(4, 3)[[1, 1]]]).roll(1, 0),
    "choice": lambda a, b: torch.where(a.real > b.imag, a, 1j).masked_fill(a == b, 2),
    "parts": lambda a, b: (a.conj().imag * 2, (a * b).real, torch.view_as_real(a + b).view(-1)),
    "views": lambda a, b: (a.T, (c := a * b)[1:], c.conj()),
    "wider": lambda a, b: a.to(torch.complex128) * b.real.double(),
    "factors": lambda a, b: a.prod(0) + b.cumprod(1) + a.prod(),
    "inverse": lambda a, b: torch.linalg.inv(a @ b.T + 5 * torch.eye(3)),
    "moments": lambda a, b: torch.var_mean(a + b, 1),
    "norms": lambda a, b: torch.linalg.vector_norm(a, dim=1) + b.var(1) + b.mean(),
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_and_its_gradients(name):
    check(ARITHMETIC[name], complexes(3, 4), complexes(3, 4), grad=True, **CLOSE)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_elementary_functions(dtype):
    names = "exp expm1 log log1p log2 sqrt rsqrt sin cos tan sinh cosh tanh sigmoid reciprocal"
    functions = [getattr(torch, x) for x in f"{names} asin acos atan asinh acosh atanh".split()]
    z = complexes(200, dtype=dtype) * torch.logspace(-3, 1, 200)
    close = CLOSE if dtype == torch.complex64 else {}
    check(lambda z: [function(z) for function in functions], z, **close)


def test_a_lazy_conjugate_as_input_and_as_gradient():
    check(lambda z: z * z, complexes(3).conj())
    z = complexes(3).requires_grad_()
    compiled = torch.compile(torch.exp, backend="ortbridge", options={"strict": True})
    found, expected = (
        torch.autograd.grad(f(z), z, z.detach().conj()) for f in (compiled, torch.exp)
    )
    assert_same(found, expected, "gradient")


def test_a_write_to_a_complex_input():
    check(lambda z, x: z.mul_(x).abs() + x.add_(1), complexes(3), torch.randn(3))


@pytest.mark.parametrize("seed", range(12))
def test_transforms(seed):
    choose = random.Random(seed).choice
    name = ["fftn", "ifftn", "rfftn", "irfftn", "hfftn", "ihfftn"][seed % 6]
    shape = [choose([2, 3, 8, 12, 53]) for _ in range(3)]
    axes, norm = choose([[0], [2], [2, 0], [0, 1, 2]]), choose(["forward", "backward", "ortho"])
    lengths = choose([None, [choose([5, 6, 16]) for _ in axes]])
    x = torch.randn(shape) if name in ("rfftn", "ihfftn") else complexes(*shape)
    transform = getattr(torch.fft, name)
    record = check(
        lambda x: transform(x, lengths, axes, norm), x, grad=True, strides=False, **CLOSE
    )
    assert record.nodes["Fft"] == len(axes)


def test_layers_as_people_write_them(operator_set):
    check(Spectral(), torch.randn(2, 3, 8, 6), grad=True, strides=False, **CLOSE)
    check(spectrogram, torch.randn(2, 300), grad=True, strides=False, **CLOSE)
    record = check(rotary, torch.randn(2, 5, 8), torch.randn(5, 4), grad=True)
    assert [len(graph.partitions) for graph in record.graphs] == [1, 1]


def test_one_graph_for_all_lengths():
    def smooth(x):
        return torch.fft.irfft(torch.fft.rfft(x, norm="ortho") * 0.5j, x.shape[-1])

    then = [(torch.randn(4, 22),), (torch.randn(2, 106),)]
    assert len(check(smooth, torch.randn(3, 10), then=then, dynamic=True, **CLOSE).graphs) == 1


def positive(a):
    return a @ a.mH + torch.eye(a.shape[-1])


FACTORIZATIONS = {
    "solve": lambda a, b: (torch.linalg.solve(a + 3, b), torch.linalg.slogdet(a), a.det()),
    "lu": lambda a, b: torch.linalg.lu(b),
    "qr": lambda a, b: torch.linalg.qr(b),
    "cholesky": lambda a, b: torch.cholesky_solve(b, torch.linalg.cholesky(positive(a))),
    "spectra": lambda a, b: (torch.linalg.svdvals(b), torch.linalg.eigvalsh(positive(a), "U")),
    "functions": lambda a, b: (torch.linalg.pinv(b), torch.linalg.matrix_exp(a)),
}


@pytest.mark.parametrize("name", slow_but(FACTORIZATIONS, "lu", "spectra"))
def test_linear_algebra(name):
    a, b = (complexes(2, 4, n, dtype=torch.complex128) for n in (4, 3))
    check(FACTORIZATIONS[name], a, b, grad=True)


def test_a_singular_complex_matrix_raises_eagers_error():
    compiled = torch.compile(torch.linalg.solve, backend="ortbridge", options={"strict": True})
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        compiled(torch.full((2, 2), 1j), complexes(2))


def test_a_large_complex_matrix_stays_with_lapack():
    with pytest.warns(FallbackWarning, match="linalg_qr has no lowering for complex"):
        check(torch.linalg.qr, complexes(65, 65), strict=False, **CLOSE)


def test_selections_by_a_mask():
    def function(z):
        return z[z.real > 0], z.masked_select(z.imag > 0), (z * (z.real > 0)).nonzero()

    check(function, complexes(4, 5))


def test_an_operator_with_no_rule_runs_in_pytorch():
    with pytest.warns(FallbackWarning, match="complex64"):
        check(lambda z: (z * 2).T.logcumsumexp(0) + 1, complexes(3, 4), strict=False)


@pytest.mark.parametrize("ops", FORMS)
def test_export(ops):
    check_export(Spectral(), torch.randn(2, 3, 8, 6), ops=ops, **CLOSE)
    then = [(torch.randn(3, 410),)]
    model = check_export(
        spectrogram, torch.randn(2, 300), ops=ops, dynamic=[0, 1], then=then, **CLOSE
    )
    assert nodes_of(model)["Fft" if ops == "native" else "DFT"] == 1


def test_a_complex_port_has_a_last_axis_of_two(tmp_path):
    z = complexes(3, 7)
    ortbridge.export(lambda z: torch.fft.ifft(z), (z,), tmp_path / "model.onnx")
    (found,) = run(session_for(tmp_path / "model.onnx"), torch.view_as_real(z))
    assert_same(torch.view_as_complex(found), torch.fft.ifft(z), "output")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_transforms_of_many_rows_in_any_order_of_memory(dtype):
    def function(x):
        planes = torch.fft.rfft2(x.permute(0, 3, 1, 2))
        return torch.fft.irfft2(planes * 2), torch.fft.fft(planes, dim=1), torch.fft.ifft(x, dim=0)

    x = torch.randn(3, 18, 34, 21, dtype=dtype)
    check(function, x, grad=True, rtol=1e-4, atol=2e-3, strides=False)


def test_windows():
    def function(x):
        kinds = ["hann", "hamming", "blackman", "bartlett", "kaiser"]
        makers = [getattr(torch, f"{kind}_window") for kind in kinds]
        plain = [make(n, *more) for make in makers for n in (0, 1, 2, 9) for more in [(), (False,)]]
        shaped = torch.hamming_window(8, True, 0.6, 0.3), torch.kaiser_window(8, False, 5.0)
        return x * torch.hann_window(x.shape[0], dtype=x.dtype), plain, shaped

    check(function, torch.randn(6, dtype=torch.float64))

"""Linear algebra, special functions, searches and statistics, beyond OpInfo's samples."""

import pytest
import torch
from conformance.closeness import require_agreement
from conformance.compiling import compiled
from torch import inf, linalg, nan, special


def test_linear_algebra_and_its_gradients():
    def function(a, b):
        positive = a @ a.mT + torch.eye(a.shape[-1])
        lower = linalg.cholesky(positive)
        solutions = linalg.solve(a, b), b.cholesky_solve(lower), linalg.pinv(b)
        return *solutions, *linalg.qr(b), *linalg.slogdet(a), linalg.matrix_exp(a)

    def observe(f):
        torch.manual_seed(0)
        leaves = [torch.randn(2, 9, n, dtype=torch.float64, requires_grad=True) for n in (9, 4)]
        results = f(*leaves)
        return results, torch.autograd.grad(sum(r.sin().sum() for r in results), leaves)

    require_agreement(observe(compiled(function)), observe(function))


def test_spectra_of_matrices_of_any_size_and_rank():
    def function(a):
        return linalg.svdvals(a), linalg.eigvalsh(a), linalg.matrix_rank(a), linalg.det(a)

    ours = compiled(function, dynamic=True)
    torch.manual_seed(0)
    for size, rank in [(5, 5), (12, 3), (4, 0)]:
        factor = torch.randn(size, rank, dtype=torch.float64)
        require_agreement(ours(factor @ factor.T), function(factor @ factor.T))


def test_a_failed_factorization_raises_eagers_error():
    with pytest.raises(linalg.LinAlgError, match="not positive-definite"):
        compiled(linalg.cholesky)(-torch.eye(2))


def test_large_matrices_stay_with_lapack():
    with pytest.raises(Exception, match="larger than 128"):
        compiled(linalg.det)(torch.eye(129))


UNARY = """
gammaln digamma erfinv ndtri erfcx i0 i0e i1 i1e modified_bessel_k0 modified_bessel_k1
scaled_modified_bessel_k0 scaled_modified_bessel_k1 spherical_bessel_j0
"""


def test_special_functions_over_their_whole_range():
    functions = [getattr(special, name) for name in UNARY.split()]

    def function(x):
        return [f(x) for f in functions], [special.polygamma(n, x.abs()) for n in (1, 2, 5)]

    sizes = torch.logspace(-12, 2.7, 300, dtype=torch.float64)
    x = torch.cat([sizes, -sizes, 1 - sizes, torch.tensor([0, 1, -1, -2, inf, -inf, nan])])
    torch.testing.assert_close(
        compiled(function)(x), function(x), rtol=1e-8, atol=1e-14, equal_nan=True
    )


def test_special_functions_of_two_arguments():
    def function(a, x):
        near = a + a.sqrt() * x.log() / 4
        gammas = special.gammainc(a, x), special.gammaincc(a, x), special.gammainc(a, near)
        degree, inside = x.clamp(max=90), (a / 3).cos()
        polynomials = special.chebyshev_polynomial_v, special.legendre_polynomial_p
        return (
            gammas,
            special.zeta(1 + x.clamp(max=20), a),
            [p(inside, degree) for p in polynomials],
        )

    grid = torch.logspace(-3, 7, 41, dtype=torch.float64)
    require_agreement(compiled(function)(grid[:, None], grid), function(grid[:, None], grid))


def test_single_precision_functions_far_from_zero():
    def function(x):
        return special.airy_ai(x), special.bessel_j1(x), special.bessel_y0(x), x.frexp()

    x = torch.linspace(-40, 40, 401)
    require_agreement(compiled(function)(x), function(x))


def test_equal_elements_sort_into_eagers_order():
    def function(x, long):
        return x.sort(), x.argsort(0, descending=True), x.sort(stable=True), long.argsort()

    arguments = torch.randint(5, (40, 300)).float(), torch.randint(5, (40_000,))
    require_agreement(compiled(function)(*arguments), function(*arguments))


def test_order_statistics_with_ties_and_nan():
    def function(x, edges):
        middles = x.median(1), x[:3].nanmedian(1), x.median(), x.nanmedian()
        return middles, torch.bucketize(x, edges), torch.searchsorted(edges, x, right=True)

    x = torch.tensor([[2, 1, 2, 1, 3, 1], [4, 4, 0, 0, 9, 5], [1, nan, 0, nan, 7, 7], [nan] * 6])
    edges = torch.tensor([0.0, 1, 1, 4, inf])
    require_agreement(compiled(function)(x, edges), function(x, edges))

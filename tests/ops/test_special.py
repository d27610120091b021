"""Special functions equal eager PyTorch on both sides of every change of method."""

import torch
from with_gradients import matches

special = torch.special
EDGES = torch.tensor([0.0, -0.0, 1e-6, 1, -1, -2, 2, 8, 30, torch.nan])
POINTS = torch.cat([torch.linspace(-12.3, 12.1, 97), EDGES])
UNARY = (
    "erfinv erfcx ndtri log_ndtr entr gammaln digamma i0 i0e i1 i1e spherical_bessel_j0 airy_ai "
    "bessel_j0 bessel_j1 bessel_y0 bessel_y1 modified_bessel_k0 modified_bessel_k1 "
    "scaled_modified_bessel_k0 scaled_modified_bessel_k1"
)
POLYNOMIALS = (
    "chebyshev_polynomial_t chebyshev_polynomial_u shifted_chebyshev_polynomial_v "
    "shifted_chebyshev_polynomial_w hermite_polynomial_h hermite_polynomial_he "
    "laguerre_polynomial_l legendre_polynomial_p"
)


def test_functions_of_one_argument():
    matches(lambda x: [getattr(special, name)(x) for name in UNARY.split()], POINTS, grad=False)


def test_polynomials():
    def every(x, degree):
        return [getattr(special, name)(x, degree) for name in POLYNOMIALS.split()]

    x = torch.linspace(-1.5, 1.5, 13).double()
    matches(every, x, torch.arange(-1, 12)[:, None], grad=False, tolerance=1e-9)


def test_incomplete_gamma_at_the_edges_of_its_domain():
    values = torch.tensor([-1, 0, 0.5, 3, 40, torch.inf])
    matches(lambda a, x: (a.igamma(x), a.igammac(x)), values[:, None], values, grad=False)


def test_zeta_and_polygamma_of_negative_numbers():
    def every(q):
        return special.zeta(2.5, q), special.zeta(3, q), q.polygamma(1), q.polygamma(2)

    matches(every, torch.tensor([-20.3, -1.4, 0, 0.2, 1, 50]).double(), grad=False, tolerance=1e-8)


def test_gradients_and_integer_inputs():
    matches(lambda x: x.lgamma() + x.digamma() + x.i0(), torch.rand(5) + 0.5)
    matches(lambda x: x.lgamma() + x.i0(), torch.arange(1, 5), grad=False)

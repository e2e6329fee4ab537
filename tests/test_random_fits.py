"""Random models, methods and records. `python bench/random_fits.py` runs many more."""

import numpy as np
import pytest
from random_fits import faults, fit, gain_of_polishing, random_case

import lpem

#: Seeds that once crashed, or ended with a nonsensical variance, a lost state or a hidden mode.
ONCE_WRONG = [34, 121, 186, 211, 2109, 2245, 3004, 3249, 7043]


@pytest.mark.parametrize("seed", [*range(40, 64), *ONCE_WRONG])
def test_a_fit_is_finite_and_converged_only_at_a_minimum(seed):
    case = random_case(seed)
    result = fit(case)
    assert result is None or faults(case, result) == [], case.words


def test_a_hard_fit_is_good_or_says_that_it_has_not_converged():
    case = random_case(5044)
    result = fit(case)
    assert not result.converged or faults(case, result) == [], case.words


def test_polishing_notices_a_fit_that_stopped_early():
    case = next(
        case
        for case in map(random_case, range(100))
        if case.words.startswith("wiener, oe-qpem") and case.mean is not None
    )
    found = fit(case).model
    start = found.with_params({name: 0.8 * value for name, value in found.params.items()})
    with pytest.warns(lpem.ConvergenceWarning):
        early = lpem.fit(start, case.u, case.y, method="oe-qpem", initial=case.initial, max_iter=0)
    assert gain_of_polishing(case, early) > 10


def test_a_noise_that_starts_at_zero_with_the_wrong_colour_is_found():
    u = np.random.default_rng(0).normal(size=2000)
    f, w = lpem.Polynomial([0, 1, 0.1]), lpem.Noise.free(nd=1)
    model = lpem.Wiener(lpem.TF([1], [1, -0.5]), f, w=w, offset=0)
    y = model.with_params({"w.var": 0.05, "w.d1": 0.8, "v.var": 0.1}).simulate(u, rng=0)
    start = model.with_params({"w.var": 0, "w.d1": -0.8, "v.var": 0.1})
    found = lpem.fit(start, u, y, method="ol-wqpem").params
    assert list(found.values()) == pytest.approx([0.05, 0.8, 0.1], rel=0.1)


def test_a_variance_that_ol_qpem_feels_only_by_rounding_spoils_no_standard_error():
    case = random_case(134)
    # The textbook value for the pole of a first-order autoregression is √((1 − d²)/N).
    result = fit(case)
    wanted = np.sqrt((1 - result.params["v[0].d1"] ** 2) / sum(map(len, case.y)))
    assert result.stderr["v[0].d1"] == pytest.approx(wanted, rel=0.25)

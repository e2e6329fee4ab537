"""The banded form of Σ, whose window is a ring. A band as wide as the record is exact."""

import numpy as np
import pytest
from dense_chain import all_free, moments, predictions
from numpy.testing import assert_allclose

import lpem
from lpem import TF, Noise, Polynomial
from lpem.data.signals import as_data
from lpem.models.chain.form import make_form
from lpem.models.loss import Loss
from lpem.models.point import Criterion

G, F = TF([0.5, 0.3], [1, -0.6]), Polynomial([0, 1, 0.5, -0.2])
FAST = TF([1, 0.5, 0.2])  # its correlation ends after two lags
MODELS = {
    "one channel": lpem.WienerHammerstein(G, F, G, w=Noise(0.3, FAST), v=Noise(0.05)),
    "correlated": lpem.WienerHammerstein(
        [[G], [TF([1, -0.4])]],
        [F, Polynomial([0, 1, -0.3, 0.1])],
        [[G, TF([0.2])], [TF([0, 0.4]), G]],
        w=Noise([[0.3, 0.1], [0.1, 0.2]], FAST),
        v=[Noise(0.05), Noise(0.1, G)],
    ),
}


def banded(model, exact, band):
    form = make_form(model.layout.w.order, exact, band, 3, False)
    return model._copy(form=form)


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize(("exact", "band"), [(0, 2), (1, 3), (0, 10), (2, 19)])
def test_any_band_that_holds_the_correlation_is_exact(model, exact, band):
    rng = np.random.default_rng(band)
    u = rng.standard_normal(40)
    y = model.simulate(u, rng=0)
    y[rng.random(y.shape) < 0.2] = np.nan
    (experiment,) = as_data(u, y)
    point = banded(model, exact, band).at(model.theta(), "zero")
    mean, sigma = moments(model, u)
    assert_allclose(point.covariance(experiment), sigma, atol=1e-10)
    for steps in (1, 4):
        found = point.predict(experiment, (experiment.y - mean)[..., None], steps=steps)
        want = predictions(mean, sigma, y, steps)[0]
        assert_allclose(mean + found.predicted[..., 0], want, atol=1e-9)

    free = all_free(model)

    def gradient(*form):
        loss, theta = Loss(Criterion.OL_WQPEM), free.theta()
        evaluator = banded(free, *form).evaluator([experiment], "zero", loss, len(u))
        return evaluator.sums(theta, np.eye(len(theta)), None, None)[0, 0, 1:]

    assert_allclose(gradient(exact, band), gradient(3, 0), rtol=1e-7, atol=1e-9)

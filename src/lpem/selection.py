"""`select`: the choice among candidate models by an information criterion."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

from lpem import checks
from lpem.checks import refuse_unknown
from lpem.data.signals import check_choice
from lpem.fitting import fit
from lpem.models.base import Model
from lpem.report.result import Result


def select(
    models: Iterable[Model], u: Any, y: Any, *, criterion: str = "bic", **options: Any
) -> list[Result]:
    """Fit each candidate and return the results, best first.

    A candidate that cannot be fitted to these data is left out with a warning. If none can, the
    first error is raised.

    Parameters
    ----------
    models : iterable of models
        They may differ in orders, delays, structure and noise model.
    criterion : {"bic", "aic", "aicc"}
        See `Result.information_criteria`.
    **options
        Those of `fit`.

    Examples
    --------
    >>> import numpy as np
    >>> from lpem import TF, Hammerstein, Noise, Polynomial
    >>> u = np.random.default_rng(0).normal(size=1000)
    >>> y = Hammerstein(Polynomial([0, 1, 1]), TF([0, 0, 1]), v=Noise(0.1)).simulate(u, rng=0)
    >>> models = [Hammerstein(Polynomial.free(2), TF.free(1, 0, nk)) for nk in range(4)]
    >>> select(models, u, y)[0].model.G.delay
    2
    """
    refuse_unknown(options, fit)
    check_choice(criterion, "criterion", ("bic", "aic", "aicc"))
    if not isinstance(models, Iterable) or isinstance(models, str):
        raise TypeError(f"models must be a list of models, not a {type(models).__name__}")
    candidates = list(models)
    if not candidates:
        raise ValueError("models is empty; give at least one candidate")
    for model in candidates:
        checks.check_model(model)
    results, errors = [], {}
    for index, model in enumerate(candidates):
        try:
            results.append(fit(model, u, y, **options))
        except ValueError as error:
            errors[index] = error
    if not results:
        raise errors[0]
    for index, cause in errors.items():
        warnings.warn(f"models[{index}] is left out: {cause}", stacklevel=2)
    return sorted(results, key=lambda result: getattr(result.information_criteria, criterion))

"""`fit`: checks the call, runs the method, and reports."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from lpem import checks
from lpem.blocks.param import as_number
from lpem.data.progress import Progress
from lpem.data.signals import Seed, check_choice, check_count
from lpem.data.workers import Workers
from lpem.estimators import saem
from lpem.estimators.estimate import Options
from lpem.estimators.methods import LIKELIHOOD, METHODS, estimated, resolved
from lpem.models.base import Model
from lpem.models.likelihood.value import check_particles
from lpem.models.search import PLAIN, Settings
from lpem.report.result import ConvergenceWarning, Result
from lpem.solve.solver import MAX_ITER, SOLVERS


def fit(
    model: Model,
    u: Any,
    y: Any,
    *,
    method: str = "auto",
    initial: str | None = None,
    solver: str = "auto",
    max_iter: int | None = None,
    tolerance: float | None = None,
    weight: Any = None,
    regularization: Any = None,
    prefilter: Any = None,
    loss: str = "squared",
    rng: Seed = 0,
    particles: int | None = None,
    workers: int = 1,
    executor: Any = None,
    progress: bool | None = None,
    **unknown: Any,
) -> Result:
    """Estimate the free parameters of `model`. It needs no start values and no scaling.

    Parameters
    ----------
    u, y : array or list of arrays
        Time is the first axis, and a list is several experiments. `u=None` is a time series, and
        NaN in `y` is a missing sample.
    method : {"auto", "oe-qpem", "oe-wqpem", "ol-qpem", "ol-wqpem", "one-step-ml", "cpf-saem"}
    initial : {"estimate", "periodic", "zero"}
        How each record starts. The default is "estimate", or "zero" for a model that decides its
        own start.
    solver : str
        "auto" or "lm" for Levenberg-Marquardt; "trust-region", "gauss-newton", "newton",
        "quasi-newton" or "steepest-descent".
    max_iter : int, optional
        The limit for each solver run, 500 by default. Reaching it gives a `ConvergenceWarning` and
        the best point. "cpf-saem" runs exactly this many iterations, 2000 by default.
    tolerance : float, optional
        The expected remaining decrease at which a search ends, in noise variances.
    weight : model or matrix, optional
        OE-WQPEM's W, or a model whose Σ⁻¹ it is. By default Σ⁻¹ at the OE-QPEM estimate.
    regularization : float, mapping or matrix, optional
        Adds θᵀ R θ to the criterion, which is a sum over samples. A number applies to every
        parameter but variances and offsets; a mapping gives one for each name.
    prefilter : TF or (num, den), optional
        Filters the prediction errors before they are squared.
    loss : {"squared", "huber"}
        With "huber", errors beyond 1.345 standard deviations count by their size, not its square.
        Under either, gross outliers are set aside and listed in the result's `outliers`.
    rng : int or Generator
        The draws of methods that draw.
    particles : int, optional
        For "cpf-saem", 20 by default, and for "one-step-ml", which by default takes what it needs.
    workers : int
        Threads that share the experiments.
    executor : concurrent.futures.Executor or distributed.Client, optional
        Shares the experiments among its workers instead.
    progress : bool, optional
        By default a bar appears on a terminal once the fit has run for a second.

    Examples
    --------
    >>> import numpy as np
    >>> from lpem import TF, Noise, Param, Polynomial, Wiener
    >>> G = TF([0, 1], [1, -Param("a", 0.5)])
    >>> model = Wiener(G, Polynomial([0, 0, 1]), w=Noise(1.0, G), v=Noise(0.1), offset=0)
    >>> u = np.random.default_rng(0).normal(size=20_000)
    >>> y = model.with_params(a=0.7).simulate(u, rng=0)
    >>> round(fit(model, u, y, method="oe-wqpem").params["a"], 1)
    0.7
    """
    checks.refuse_unknown(unknown, fit)
    with Workers(workers, executor) as pool, Progress(progress) as bar:
        result = fitted(
            model, u, y, pool, bar, method=method, initial=initial, solver=solver,
            max_iter=max_iter, tolerance=tolerance, weight=weight, regularization=regularization,
            prefilter=prefilter, loss=loss, rng=rng, particles=particles,
        )  # fmt: skip
    if not result.converged:
        warnings.warn(f"the fit did not converge: {result.message}", ConvergenceWarning, 2)
    return result


def fitted(
    model: Model,
    u: Any,
    y: Any,
    workers: Workers,
    progress: Progress,
    *,
    method: str = "auto",
    initial: str | None = None,
    solver: str = "auto",
    max_iter: int | None = None,
    tolerance: float | None = None,
    weight: Any = None,
    regularization: Any = None,
    prefilter: Any = None,
    loss: str = "squared",
    rng: Seed = 0,
    particles: int | None = None,
) -> Result:
    """`fit`, with its workers running and no warning."""
    check_choice(method, "method", METHODS)
    model, data, initial = checks.problem(model, u, y, initial)
    max_iter = check_count(
        LIKELIHOOD.get(method, MAX_ITER) if max_iter is None else max_iter, "max_iter"
    )
    if tolerance is not None and not as_number(tolerance, "tolerance") > 0:
        raise ValueError(f"tolerance is {tolerance}; it must be positive")
    if not isinstance(rng, np.random.Generator):
        rng = check_count(0 if rng is None else rng, "rng")  # the same call gives the same result
    penalty = checks.as_penalty(regularization, model)
    huber = check_choice(loss, "loss", ("squared", "huber")) == "huber"
    settings = Settings(
        check_choice(solver, "solver", SOLVERS), max_iter, penalty, {}, workers, progress
    )
    weight, prefilter = checks.as_weight(weight, data, initial), checks.as_prefilter(prefilter)
    particles = check_particles(particles)
    options = Options(settings, tolerance, weight, prefilter, huber, rng, particles)
    _check_likelihood(method, model, initial, options)
    estimate = estimated(model, data, initial, resolved(method, model, options), options)
    estimate.settings = replace(estimate.settings, workers=PLAIN.workers, progress=PLAIN.progress)
    estimate.options = replace(options, settings=estimate.settings)
    return Result.of(estimate)


def _check_likelihood(method: str, model: Model, initial: str, options: Options) -> None:
    """Refuse what a likelihood method cannot do before its start is fitted."""
    if options.particles and method not in LIKELIHOOD:
        raise ValueError(f'particles belongs to "one-step-ml" and "cpf-saem", not to {method!r}')
    if method in LIKELIHOOD:
        if options.settings.penalty is not None or options.huber:
            refused = 'loss="huber"' if options.huber else "regularization"
            raise ValueError(f"{refused} cannot go with method={method!r}")
        check_count(options.settings.max_iter, "max_iter", 0, saem.MAX_ITERATIONS)
        hidden = model.hidden(initial)
        if hidden is not None and method == "cpf-saem":
            hidden.check_sampler()

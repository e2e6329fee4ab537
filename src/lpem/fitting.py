"""`fit`: the one place that puts the steps of an estimation in order."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lpem import checks
from lpem.blocks.param import as_number
from lpem.errors import Infeasible
from lpem.estimators import arx, auto, collapse, one_step, pem, roles, saem
from lpem.estimators.criterion.weights import ModelWeight
from lpem.estimators.estimate import Estimate, Options
from lpem.estimators.solving.solver import MAX_ITER, SOLVERS
from lpem.models import centring, gauge
from lpem.models.base import Model
from lpem.models.likelihood.value import check_particles
from lpem.models.point import Criterion
from lpem.parallel import Workers
from lpem.progress import Progress
from lpem.result import ConvergenceWarning, Result
from lpem.signals import Seed, as_data, check_choice, check_count

_HUGE = 400_000  # output values from which the start comes from a fit to a part of the data
_PART = 100_000
_VARIED = 16  # experiments that the part draws on
_ROUGH = 0.1  # the tolerance on the part, whose own minimum is many noise variances off
_PROBE = 8  # iterations on the part that tell whether start values are far off


def _after_auto(finish: Callable[[Estimate], Estimate], estimate: Estimate) -> Estimate:
    """A likelihood method, from the estimate of "auto"."""
    options = replace(estimate.options, max_iter=MAX_ITER, tolerance=None)
    method = _method("auto", estimate.model, options)
    start = finished(replace(estimate, method=method, options=options))
    return finish(replace(start, method=estimate.method, options=estimate.options))


#: The methods that use the likelihood, with their defaults for `max_iter`.
_LIKELIHOOD = {"one-step-ml": one_step.MAX_STEPS, "cpf-saem": saem.ITERATIONS}

#: Each takes an `Estimate` that holds the user's model and no stage yet, and finishes it.
METHODS: dict[str, Callable[[Estimate], Estimate]] = {
    "auto": auto.auto,
    "oe-qpem": pem.oe_qpem,
    "oe-wqpem": pem.oe_wqpem,
    "ol-qpem": pem.ol_qpem,
    "ol-wqpem": pem.ol_wqpem,
    "one-step-ml": partial(_after_auto, one_step.one_step_ml),
    "cpf-saem": partial(_after_auto, saem.cpf_saem),
}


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
        begun = prepared(
            model, u, y, method=method, initial=initial, solver=solver, max_iter=max_iter,
            tolerance=tolerance, weight=weight, regularization=regularization, prefilter=prefilter,
            rng=rng, particles=particles, workers=pool, progress=bar,
        )  # fmt: skip
        result = Result.of(finished(begun))
    if not result.converged:
        warnings.warn(f"the fit did not converge: {result.message}", ConvergenceWarning, 2)
    return result


def prepared(
    model: Model,
    u: Any,
    y: Any,
    *,
    method: str = "auto",
    initial: str | None = None,
    weight: Any = None,
    regularization: Any = None,
    prefilter: Any = None,
    max_iter: int | None = None,
    **plain: Any,
) -> Estimate:
    """The checked problem, as an estimate with no stage yet."""
    checks.check_model(model)
    check_choice(method, "method", METHODS)
    if y is None:
        raise ValueError("y is None, but a fit needs the measured outputs")
    data = as_data(u, y)
    model = model.adapted(data)
    if initial is None:
        initial = "estimate" if "estimate" in model.initial_modes else "zero"
    initial = model.check_initial(initial)
    options = Options(
        weight=checks.as_weight(weight, data, initial),
        penalty=checks.as_penalty(regularization, model),
        prefilter=checks.as_prefilter(prefilter),
        max_iter=_LIKELIHOOD.get(method, MAX_ITER) if max_iter is None else max_iter,
        **plain,
    )
    check_choice(options.solver, "solver", SOLVERS)
    check_count(options.max_iter, "max_iter")
    if options.tolerance is not None and not as_number(options.tolerance, "tolerance") > 0:
        raise ValueError(f"tolerance is {options.tolerance}; it must be positive")
    if options.rng is None:  # the same call gives the same result
        options = replace(options, rng=0)
    elif not isinstance(options.rng, np.random.Generator):
        check_count(options.rng, "rng")
    _check_likelihood(method, model, initial, options)
    data = data.without_first(model.dead_time(initial))
    checks.check_informative(model, data, initial)
    return Estimate(model, data, initial, _method(method, model, options), options)


def finished(estimate: Estimate) -> Estimate:
    """Run the method on a `prepared` problem, and put the outcome in its standard form."""
    plain = replace(estimate.options, workers=_IDLE.workers, progress=_IDLE.progress)
    return replace(arx.by_regression(estimate) or _searched(estimate), options=plain)


def _searched(estimate: Estimate) -> Estimate:
    data, initial, options = estimate.data, estimate.initial, estimate.options
    model, shifted, restore = estimate.model, data, None
    if sum(e.y.size for e in data) > _HUGE:  # too large to centre in a copy, or to search from afar
        model = _from_a_part(estimate)
    elif options.penalty is None and not isinstance(options.weight, ModelWeight):
        model, shifted, restore = centring.centred(model, data, initial)
    centred = shifted is not data
    if model is not estimate.model or centred:
        estimate = replace(estimate, model=model, data=shifted)
    begun, estimate = estimate, METHODS[estimate.method](estimate)
    if (fewer := collapse.without_collapsed(estimate)) is not None:
        estimate = METHODS[begun.method](replace(begun, data=fewer))
        pairs = zip(data, fewer, strict=True)
        data = replace(data, experiments=tuple(replace(a, y=a.y + 0 * b.y) for a, b in pairs))
    if restore is not None and centred:
        estimate = estimate.transformed(restore, data)
    model, pinned = gauge.normalise(estimate.model, data, initial)
    if model is not estimate.model:
        estimate = estimate.equivalent(model)
    starts = estimate.starts
    if starts is None:
        main = estimate.main
        starts = estimate.objective(main.criterion, main.weight).best_starts(estimate.theta)
    return replace(estimate, starts=starts, pinned=tuple(pinned))


_IDLE = Options()


def _method(method: str, model: Model, options: Options) -> str:
    """`method`, with "auto" resolved where the model or the options leave no choice."""
    if options.weight is not None:
        if method not in ("auto", "oe-wqpem"):
            raise ValueError(f'weight belongs to method="oe-wqpem", not to {method!r}')
        return "oe-wqpem"
    filtered = options.prefilter is not None
    if method != "auto":
        if filtered and method not in ("oe-qpem", "oe-wqpem", "ol-qpem"):
            raise ValueError(
                f"prefilter cannot go with method={method!r}, whose noise model would undo it; "
                'use "oe-qpem", "oe-wqpem" or "ol-qpem"'
            )
        return method
    if roles.has_white_errors(model) or not getattr(model, "has_covariance", True):
        return "oe-qpem"
    if not roles.has_process_noise(model) and (filtered or options.penalty is not None):
        return "ol-qpem"
    return "oe-qpem" if filtered else method


def _check_likelihood(method: str, model: Model, initial: str, options: Options) -> None:
    """Refuse what a likelihood method cannot do before its start is fitted."""
    if check_particles(options.particles) and method not in _LIKELIHOOD:
        raise ValueError(f'particles belongs to "one-step-ml" and "cpf-saem", not to {method!r}')
    if method in _LIKELIHOOD:
        if options.penalty is not None:
            raise ValueError(f"regularization cannot go with method={method!r}")
        check_count(options.max_iter, "max_iter", 0, saem.MAX_ITERATIONS)
        hidden = model.hidden(initial)
        if hidden is not None and method == "cpf-saem":
            hidden.check_sampler()


def _from_a_part(estimate: Estimate) -> Model:
    model, data = estimate.model, estimate.data
    small, options = estimate.part(_PART // data.ny, _VARIED), estimate.options
    part, initial = small.data, small.initial
    method = estimate.method if estimate.method.startswith(("oe", "ol")) else "ol-wqpem"
    if sum(e.y.size for e in part) > _HUGE or options.weight is not None:
        return model
    try:
        checks.check_informative(model, part, initial)
    except ValueError:
        return model
    rough = replace(options, tolerance=_ROUGH)
    small = replace(small, method=method, options=rough)
    try:
        near = method.startswith("oe") and _starts_near(estimate, small)
        return model if near else finished(small).model
    except Infeasible:
        return model


def _starts_near(estimate: Estimate, part: Estimate) -> bool:
    """Whether the model has start values that steps on `part` improve by under 1 % overall.

    From there, a part has only its own noise to offer, and follows that far along any flat valley.
    """
    if np.isnan(estimate.theta[~roles.noise_only(estimate.model)]).any():
        return False
    options = replace(estimate.options, max_iter=_PROBE)
    probe = pem.fit_mean(replace(part, options=options), role=None, tolerance=1.0)
    after = replace(estimate, model=probe.model).objective(Criterion.OE_QPEM)
    try:
        before = estimate.objective(Criterion.OE_QPEM).value(estimate.theta)
    except (Infeasible, ValueError):  # an unstable guess, or a spline that has no knots yet
        return False
    return before < 1.01 * after.value(probe.theta)

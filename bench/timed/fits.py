"""The rows that estimate."""

from dataclasses import replace
from functools import partial
from importlib import import_module

import numpy as np
import paper_model as paper
from baselines import covariance, linear, sampling
from baselines.mean import SigmoidAtNodes
from scipy.optimize import curve_fit
from square_law import dense_fit

import lpem
from timed import cases
from timed.cases import ORDERS, SQUARE_LAW, WH, square_record
from timed.measure import Job, Row

METHODS = "oe-qpem", "oe-wqpem", "ol-qpem", "ol-wqpem"


def same(n):
    """How far apart two searches may leave the mean squared error."""
    return 0.001 + 15 / n


def similar(n):
    """The same for two estimators."""
    return 0.002 + 75 / n


def statistical(n):
    """How far apart two estimators may put a pole."""
    return 0.005 + 2 / np.sqrt(n)


def fitting(model, data, answer, **options):
    return Job(partial(lpem.fit, model, **options), data, answer)


def squared_error(result, u, y, initial="zero"):
    return np.nanmean(np.subtract(y, result.model.mean(u, initial=initial)) ** 2)


def chain_fit(case, model, **options):
    return fitting(model, case.record, partial(squared_error, initial=case.initial), **options)


def mean_fit(case, name="MINPACK, mean", curve=lambda: None, **states):
    start = case.chain(0.1) | states

    def fit(u, y):
        return np.mean(case.problem(u, y, start, curve()).fit().fun ** 2)

    return Job(fit, case.record, name=name)


def same_start(case, **options):
    options = {"method": "oe-qpem", "initial": case.initial} | options
    return chain_fit(case, case.mean_start, **options)


WH_MEAN = mean_fit(WH)


def chains(named):
    for name, case in named.items():
        baseline = WH_MEAN if case is WH else mean_fit(case)
        yield Row(name, chain_fit(case, case.model), baseline, similar, easier=True)
        yield Row(f"{name}: same start, OE-QPEM", same_start(case), baseline, same)


def channels():
    def apart(u, y):
        fits = [mean_fit(case).call(u, one) for case, one in zip(cases.OUTPUTS, y.T, strict=True)]
        return np.mean(fits)

    model, data, values = cases.TWO_OUTPUTS, cases.two_outputs, {}
    for i, case in enumerate(cases.OUTPUTS):
        for name, value in case.values(0.1).items():
            values[name.replace("G.", f"G[{i}][0].").replace("f.", f"f[{i}].")] = value
    start = model.with_params({name: values[name] for name in model.params if name[0] in "Gf"})
    w = (lpem.Noise(lpem.Param(f"w{i}", (0.9 * cases.SIGMA) ** 2)) for i in range(2))
    start = start.with_links(w=tuple(w), v=(lpem.Noise(cases.R),) * 2)
    baseline = Job(apart, data, name="MINPACK, each mean")
    yield Row(
        "Wiener, 2 outputs", fitting(model, data, squared_error), baseline, similar, easier=True
    )
    ours = fitting(start, data, squared_error, method="oe-qpem", initial="zero")
    yield Row("Wiener, 2 outputs: same start, OE-QPEM", ours, baseline, same)


def options():
    """Of the Wiener-Hammerstein fit."""
    easier = partial(Row, baseline=WH_MEAN, tolerance=similar, easier=True)
    yield easier("given start values", chain_fit(WH, WH.start))
    ours = chain_fit(WH, WH.start, method="oe-qpem", initial="zero")
    yield easier("given start values, `oe-qpem`, then the noise model", ours)
    for method in METHODS:
        yield easier(f"`{method}`", chain_fit(WH, WH.model, method=method))
    yield easier("`one-step-ml`", chain_fit(WH, WH.model, method="one-step-ml"))
    yield easier('`initial="zero"`', chain_fit(WH, WH.model, initial="zero"))
    ours = replace(same_start(WH, initial="estimate"), answer=lambda result, *_: result.cost)
    baseline = mean_fit(WH, "MINPACK, mean and start state", z1=[0, 0], z2=[0, 0])
    yield Row('`initial="estimate"`: same start, OE-QPEM', ours, baseline, same)
    case = cases.PERIODIC
    ours, baseline = chain_fit(case, case.model, initial="periodic"), mean_fit(case)
    yield easier('`initial="periodic"`', ours, baseline=baseline)
    yield Row('`initial="periodic"`: same start, OE-QPEM', same_start(case), baseline, same)
    baseline = mean_fit(WH, "MINPACK, mean by Gauss-Hermite", SigmoidAtNodes)
    yield Row("same start, OE-QPEM, beside quadrature", same_start(WH), baseline, same)

    def through_problem(u, y):
        problem = lpem.Problem(WH.start, u, y, method="oe-qpem", initial="zero")
        return problem.residuals(problem.start), problem.jacobian(problem.start)

    def in_numpy(u, y):
        problem = WH.problem(u, y, WH.chain(0.1))
        return problem.residuals(problem.start), problem.jacobian(problem.start)

    job = partial(Job, data=WH.record, answer=lambda both, *_: np.abs(both[0]))
    baseline = job(in_numpy, name="`lfilter`, table")
    yield Row("`Problem`: residuals and Jacobian", job(through_problem), baseline)


def theta(result, *_):
    return result.params["theta"]


def square_fit(model, **options):
    return fitting(model, square_record, theta, **{"initial": "zero"} | options)


def square_baseline(name, fit, **options):
    return Job(fit, square_record, name=name + ", Brent", **options)


def methods():
    """On the square law, where a baseline can minimise the same criterion."""
    alike = {}
    for method in METHODS:
        fit = partial(covariance.square_law_fit, method=method)
        alike[method] = square_baseline("`lfilter`" if method == "oe-qpem" else "celerite2", fit)
        yield Row(f"square law, `{method}`", square_fit(SQUARE_LAW, method=method), alike[method])
    yield Row("square law, `auto`", square_fit(SQUARE_LAW), alike["oe-wqpem"], statistical)

    def likeliest(u, y):
        return covariance.search(lambda theta: -sampling.square_law_likelihood(u, y, theta))

    baseline = square_baseline("point-mass filter", likeliest)
    for method in ("one-step-ml", "cpf-saem"):
        yield Row(f"square law, `{method}`", square_fit(SQUARE_LAW, method=method), baseline)

    def records(n):
        count = n // 500
        return [list(signal[: 500 * count].reshape(count, 500)) for signal in square_record(n)]

    fit_many = partial(lpem.fit_many, SQUARE_LAW, method="oe-wqpem", initial="zero")
    ours = Job(fit_many, records, lambda results, *_: [theta(result) for result in results])
    loop = Job(
        lambda *both: list(map(alike["oe-wqpem"].call, *both)),
        records,
        name="a loop of celerite2, Brent",
    )
    yield Row("`fit_many`, records of 500", ours, loop)


def general():
    """The square law from the user's functions."""
    for name, cov in (("diagonal", cases.variance), ("banded", cases.band)):
        ours = square_fit(lpem.Moments(paper.mean, cov, params=[paper.THETA]), method="ol-wqpem")
        baseline = square_baseline("SciPy", partial(covariance.banded_fit, paper.mean, cov))
        yield Row(f"`Moments`, {name} Σ, `ol-wqpem`", ours, baseline)
    ours = square_fit(paper.moments(), method="ol-wqpem")
    baseline = square_baseline("Cholesky", lambda u, y: dense_fit(u, y, "ol-wqpem")[0], dense=True)
    ours.dense = True
    yield Row("`Moments`, dense Σ, `ol-wqpem`", ours, baseline)

    def simulated(mean):
        def fit(u, y):
            return sampling.mean_fit(lambda p: mean(u, p, 64), y)

        return square_baseline("mean of 64 runs", fit)

    looped = simulated(partial(sampling.state_space_mean, paper.f, paper.g))
    for name, model, baseline in (
        ("`StateSpace`", paper.state_space, looped),
        ("`Simulator`", paper.simulator, simulated(partial(sampling.simulator_mean, paper.fn))),
    ):
        yield Row(name, square_fit(model()), baseline, statistical, easier=True)
        ours = square_fit(model(realisations=64), method="oe-qpem")
        yield Row(f"{name}: 64 runs, OE-QPEM", ours, baseline, statistical)
    ours = Job(lambda u, y: lpem.fit(cases.compiled(), u, y, initial="zero"), square_record, theta)
    yield Row("`StateSpace`, compiled", ours, looped, statistical, easier=True)


def poles(result, *_):
    return result.model.G.den[1:3]


def linear_models():
    data = partial(cases.linear_record, "arx")
    solved = partial(Job, name="normal equations")
    baseline = solved(lambda u, y: linear.arx(u, y, 2, 2)[0][:2], data)
    yield Row("ARX", fitting(lpem.arx(2, 2), data, poles), baseline)
    ours = fitting(lpem.arx(30, 30), data, lambda result, *_: result.model.H.den[1:3])
    baseline = solved(lambda u, y: linear.arx(u, y, 30, 30)[0][:2], data)
    yield Row("ARX, order 30", ours, baseline, statistical)
    ours = fitting(lpem.arx(2, 2), cases.two_by_two, lambda r, u, y: np.var(r.residuals, axis=0))
    baseline = solved(lambda u, y: np.diag(linear.arx(u, y, 2, 2)[1]), cases.two_by_two)
    yield Row("ARX, 2 inputs and 2 outputs", ours, baseline, 0.02)
    orders = range(1, 6)
    select = partial(lpem.select, [lpem.arx(n, n) for n in orders])
    ours = Job(select, data, lambda results, *_: len(results[0].model.G.den) - 1)
    yield Row("`select`, 5 ARX models", ours, solved(partial(linear.best_arx, orders=orders), data))

    for kind in ("oe", "armax", "bj"):
        data, start = partial(cases.linear_record, kind), cases.linear_start(kind)
        name, make = kind.upper(), partial(getattr(lpem, kind), *ORDERS[kind])
        ours, bare = fitting(make(), data, poles), make(offset=0)
        fit = partial(linear.pem, kind, start=start)
        baseline = Job(fit, data, lambda theta, *_: theta[2:4], "MINPACK, `lfilter`")
        yield Row(name, ours, baseline, easier=True)
        values = dict(zip([key for key in bare.params if key != "v.var"], start, strict=True))
        given = fitting(bare.with_params(values), data, poles, initial="zero")
        yield Row(f"{name}: same start", given, baseline)
        yield Row(f"{name}, beside a peer", ours, Job(partial(_pysib, kind), data, name="pysib"))

    data = cases.WIENER.record
    plain = cases.Case(None, ())
    ours = Job(partial(lpem.bla, nb=3, nf=2), data, poles)

    def approximation(u, y):
        problem = plain.problem(u, y, plain.chain(0.1))
        return problem.fit().x[3:5]

    yield Row("`bla`", ours, Job(approximation, data, name="MINPACK, mean"), 0.02, easier=True)


def _pysib(kind, u, y):
    model = getattr(import_module("pysib"), kind)(u, y, *ORDERS[kind], 1)[1]
    return model["A" if kind == "armax" else "F"][1:]


def curves():
    def decay(x, a, tau, c):
        return a * np.exp(-x / tau) + c

    def data(n):
        x = np.linspace(0, 5, n)
        return x, decay(x, 3, 2, 0.5) + 0.1 * cases.white(n)

    def ours(x, y):
        result = lpem.nls(lambda x, p: decay(x, **p), x, y, {"a": 1, "tau": 1, "c": 0})
        return [*result.params.values(), *result.stderr.values()]

    def theirs(x, y):
        values, cov = curve_fit(decay, x, y, [1, 1, 0])
        return [*values, *np.sqrt(np.diag(cov))]

    yield Row("`nls`, with `stderr`", Job(ours, data), Job(theirs, data, name="`curve_fit`"), 1e-4)

    def periods(n):
        u = np.tile(cases.white(n // 4), 4)
        return u, WH.truth.simulate(u, rng=1, initial="periodic"), n // 4

    def response(u, y, period):
        return lpem.frequency_response(u, y, period, lines=np.arange(1, period // 2 + 1)).G

    baseline = Job(lambda *data: linear.frequency_response(*data)[0], periods, name="`rfft`")
    yield Row("`frequency_response`", Job(response, periods), baseline, 1e-6)


SECTIONS = {
    "Fits of block models": [*chains(cases.CHAINS), *channels()],
    "Hard fits": [*chains(cases.HARD)],
    "Options of the Wiener-Hammerstein fit": [*options()],
    "Methods": [*methods()],
    "Fits of general models": [*general()],
    "Linear fits, curves and spectra": [*linear_models(), *curves()],
}

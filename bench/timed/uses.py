"""The rows that use a model or a result, read a file or run a command."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import openpyxl
import pandas as pd
import paper_model as paper
from baselines import covariance, linear, sampling
from scipy import io, linalg, signal
from scipy.signal import lfilter
from square_law import dense_moments

import lpem
from timed import cases
from timed.cases import G1, G2, POLE, SIGMA, SIGMOID, WH, WIENER, Q, R, square_record
from timed.measure import Job, Row

FOLDER = tempfile.TemporaryDirectory()
#: The unit of the table's last column.
PASS = Job(lambda u, y: lfilter(*G1, u), WH.record)


def pair(name, data, ours, baseline_name, baseline, tolerance=0.01, easier=False, **both):
    """A row on one set of data. `ours` is a call, or what `using` gives."""
    theirs = Job(baseline, data, name=baseline_name, **both)
    call, fresh = ours if isinstance(ours, tuple) else (ours, Job.fresh)
    return Row(name, Job(call, data, fresh=fresh, **both), theirs, tolerance, easier)


def using(model, call):
    """`call(model, *data)` on a new copy, since the baselines keep no tables between calls."""
    return call, lambda *data: (model.with_params(), *data)


def method(model, name, takes_y=True, **options):
    def call(model, u, y):
        return getattr(model, name)(*(u, y)[: 1 + takes_y], **options)

    return using(model, call)


def numpy_mean(case):
    chain = case.chain()

    def mean(u, y):
        problem = case.problem(u, y, chain)
        return problem.mean(problem.start)

    return mean


def factored(u, case=WIENER):
    """(μ, Σ) of a Wiener case."""
    x = lfilter(*case.G1, u)
    x = np.r_[np.zeros(case.delay), x[: -case.delay]] if case.delay else x
    mean, a = covariance.hermite(case.f, x, SIGMA)
    return mean, covariance.Semiseparable(a, POLE, R)


def errors(case, u, y):
    mean, sigma = factored(u, case)
    return sigma.errors(y - mean)


def simulations():
    def noisy(u, y):
        w, v = cases.white((2, len(u)), 0)
        x = lfilter(*G1, u) + lfilter([Q**0.5], [1, -POLE], w)
        return lfilter(*G2, SIGMOID(x)) + R**0.5 * v

    def quiet(u, y):
        return lfilter(*G2, SIGMOID(lfilter(*G1, u)))

    ours, spread = method(WH.truth, "simulate", False, rng=0), lambda y, *_: np.std(y)
    yield pair("`simulate`", WH.record, ours, "`lfilter`", noisy, 0.05, answer=spread)
    ours = method(WH.truth, "simulate", False, noise=False)
    yield pair("`simulate`, no noise", WH.record, ours, "`lfilter`", quiet, 1e-9)
    named = {"": WH, ", periodic": cases.PERIODIC}
    named |= {f", {name}": cases.HARD[name] for name in ("delay of 200", "experiments of 256")}
    for name, case in named.items():
        ours = method(case.truth, "mean", False, initial=case.initial)
        yield pair(f"`mean`{name}", case.record, ours, "`lfilter`, table", numpy_mean(case), 1e-3)
    for name, model, theirs in (
        ("StateSpace", paper.state_space, partial(sampling.state_space_mean, paper.f, paper.g)),
        ("Simulator", paper.simulator, partial(sampling.simulator_mean, paper.fn)),
    ):
        yield pair(
            f"`mean`, `{name}`, 64 runs",
            square_record,
            method(model(realisations=64).with_params(theta=0.7), "mean", False),
            "NumPy",
            lambda u, y, mean=theirs: mean(u, {"theta": 0.7}, 64),
            0.3,
        )


def predictions():
    def innovations(case):
        return using(case.truth, lambda model, u, y: model.innovations(u, y)[0])

    def kalman(u, y):
        mean, a = covariance.hermite(SIGMOID, lfilter(*G1, u), SIGMA)
        return covariance.kalman_errors(y - lfilter(*G2, mean), a, POLE, R, G2)

    def predicted(steps, u, y):
        mean, sigma = factored(u)
        return y - sigma.errors(y - mean) if steps == 1 else mean + sigma.predicted(y - mean, steps)

    def forecast(u, y):
        mean, sigma = factored(np.r_[u, u[:100]])
        change, var = sigma.forecast(y - mean[: len(y)])
        return mean[len(y) :] + change, var

    yield pair("`innovations`", WH.record, innovations(WH), "statsmodels", kalman)
    for name, case in (("Wiener", WIENER), ("delay of 200", cases.HARD["delay of 200"])):
        ours, theirs = innovations(case), partial(errors, case)
        yield pair(f"`innovations`, {name}", case.record, ours, "celerite2", theirs)
    truth, data = WIENER.truth, WIENER.record
    for steps in (1, 10):
        ours, theirs = method(truth, "predict", steps=steps), partial(predicted, steps)
        yield pair(f"`predict`, Wiener, {steps} ahead", data, ours, "celerite2", theirs)
    ours, theirs = method(truth, "predict", initial="estimate"), partial(predicted, 1)
    yield pair("`predict`, Wiener, unknown start", data, ours, "celerite2", theirs, 0.2, True)
    ours = using(truth, lambda model, u, y: model.forecast(u, y, u[:100]))
    yield pair("`forecast`, Wiener", data, ours, "celerite2", forecast)

    def streaming(model, size):
        def stream(model, u, y):
            update = lpem.Predictor(model).update
            return [update(u[t : t + size], y[t : t + size])[0] for t in range(0, len(u), size)]

        return using(model, stream)

    joined = partial(pair, answer=lambda pieces, *_: np.hstack(pieces))
    name, ours = "`Predictor`, Wiener, 4096 at a time", streaming(truth, 4096)
    yield joined(
        name, data, ours, "celerite2, all at once", lambda *both: [predicted(1, *both)], easier=True
    )
    data = partial(cases.linear_record, "bj")
    for size in (1, 4096):
        name, ours = f"`Predictor`, linear, {size} at a time", streaming(cases.BOX_JENKINS, size)
        theirs = partial(covariance.stream, G=(cases.B, cases.F), H=(cases.C, cases.D), size=size)
        yield joined(name, data, ours, "`lfilter` with `zi`", theirs)

    yield pair(
        "`covariance`, square law",
        square_record,
        method(paper.blocks().with_params(theta=0.7), "covariance", False),
        "NumPy",
        lambda u, y: dense_moments(u, 0.7)[1],
        dense=True,
    )
    yield pair(
        "`linalg.ldl`",
        lambda n: (linalg.toeplitz(1 / (1 + np.arange(n))),),
        lambda sigma: np.ravel(lpem.linalg.ldl(sigma)[1]),
        "Cholesky",
        lambda sigma: np.diag(linalg.cholesky(sigma, lower=True, check_finite=False)) ** 2,
        dense=True,
    )


def likelihoods():
    def gaussian(u, y):
        from statsmodels.tsa.innovations.arma_innovations import arma_loglike

        v = y - lfilter(cases.B, cases.F, u)
        return arma_loglike(v, -np.array(cases.D[1:]), np.array(cases.C[1:]), 0.25)

    data, ours = partial(cases.linear_record, "bj"), method(cases.BOX_JENKINS, "log_likelihood")
    yield pair("`log_likelihood`, linear", data, ours, "statsmodels", gaussian, 1e-6)
    ours = method(cases.SQUARE_LAW.with_params(theta=0.7), "log_likelihood")
    theirs = partial(sampling.square_law_likelihood, theta=0.7)
    yield pair("`log_likelihood`, square law", square_record, ours, "point-mass filter", theirs)
    theirs = partial(sampling.bootstrap_likelihood, G1=G1, f=SIGMOID, G2=G2, pole=POLE, q=Q, r=R)
    name = "bootstrap filter, 1024 particles"
    yield pair(
        "`log_likelihood`", WH.record, method(WH.truth, "log_likelihood"), name, theirs, 0.02
    )


@cache
def fitted(case, n, method="auto", initial="estimate"):
    return lpem.fit(case.start, *case.record(n), method=method, initial=initial)


def after_fit(case, call, answer=Job.answer, **options):
    """`call(result, u, y)` on a result that has not yet worked anything out on demand."""

    def data(n):
        return fitted(case, n, **options), *case.record(n)

    def fresh(result, u, y):
        return replace(result, model=result.model.with_params()), u, y

    return Job(call, data, answer, fresh=fresh)


def numpy_plot(u, y):
    mean, sigma = factored(u)
    e, x = sigma.errors(y - mean) / np.sqrt(sigma.var), np.linspace(-4, 4, 200)
    omega, G = signal.freqz(*G1)
    figure, axes = plt.subplots(2, 4, figsize=(14, 7), layout="constrained")
    roots = np.roots(G1[1])
    panels = [
        [np.column_stack([y, mean])],
        [linear.correlations(e, e), "o"],
        [linear.correlations(e, u), "o"],
        [mean[:2000], e[:2000] ** 2, "."],
        [omega, 20 * np.log10(np.abs(G))],
        [omega, np.unwrap(np.angle(G))],
        [roots.real, roots.imag, "x"],
        [x, SIGMOID(x)],
    ]
    for ax, lines in zip(axes.flat, panels, strict=True):
        ax.plot(*lines)
        ax.set(xlabel="x", ylabel="y", title="a panel")
    return draw(figure)


def draw(figure):
    figure.canvas.draw()
    plt.close(figure)
    return 0


def results():
    def sandwich_of(case):
        def solved(n):
            problem = case.problem(*case.record(n), case.chain())
            return problem, problem.fit().x

        return Job(lambda problem, x: problem.stderr(x)["a1", 0], solved, name="mean's sandwich")

    def stderr(result, u, y):
        return len(result.stderr)

    sandwich = sandwich_of(WH)
    yield Row("`stderr`", after_fit(WH, stderr), sandwich, None, easier=True)
    ours = after_fit(
        WIENER, lambda result, u, y: result.stderr["G.a1"], method="oe-qpem", initial="zero"
    )
    yield Row("`stderr`, Wiener, OE-QPEM", ours, sandwich_of(WIENER), 0.4, easier=True)
    ours = after_fit(cases.HARD["experiments of 256"], stderr)
    yield Row("`stderr`, experiments of 256", ours, sandwich, None, easier=True)
    ours = after_fit(WH, lambda result, u, y: len(result.summary()))
    yield Row("`summary`", ours, sandwich, None, easier=True)
    ours = Job(lambda u, y: WH.truth.asymptotic_cov(u), WH.record)
    yield Row("`asymptotic_cov`", ours, sandwich, None, easier=True)
    ours = Job(lambda u, y: len(WH.truth.identifiability(u)), WH.record)
    yield Row("`identifiability`", ours, sandwich, None, easier=True)

    def tests(u, y):
        mean, sigma = factored(u)
        e = sigma.errors(y - mean) / np.sqrt(sigma.var)
        return linear.portmanteau(e, e), linear.portmanteau(e, u)

    ours = after_fit(WIENER, lambda result, u, y: len(result.diagnose()))
    baseline = Job(tests, WIENER.record, name="celerite2, 2 plain tests")
    yield Row("`diagnose`, Wiener", ours, baseline, None, easier=True)
    ours = after_fit(WIENER, lambda result, u, y: result.residuals, initial="zero")
    baseline = Job(partial(errors, WIENER), WIENER.record, name="celerite2")
    yield Row("`residuals`, Wiener", ours, baseline, 0.3)

    mean = numpy_mean(WH)
    rmse = Job(lambda u, y: np.std(y - mean(u, y)), WH.record, name="`lfilter`, table")
    ours = after_fit(WH, lambda result, u, y: result.compare(u, y).rmse)
    yield Row("`compare`, unknown start", ours, rmse, 0.1, easier=True)
    ours = after_fit(WH, lambda result, u, y: result.compare(u, y, initial="zero").rmse)
    yield Row("`compare`", ours, rmse, 0.1)
    ours = after_fit(WIENER, lambda result, u, y: draw(result.plot()))
    baseline = Job(numpy_plot, WIENER.record, name="Matplotlib, 8 panels, no bands")
    yield Row("`plot`, Wiener, drawn", ours, baseline, None, easier=True)


@cache
def written(suffix, n, kind=None):
    """The arguments of a reader: a file of the Wiener-Hammerstein record, or of a linear one."""
    path = Path(FOLDER.name) / f"{kind}{n}.{suffix}"
    u, y = np.round(cases.linear_record(kind, n) if kind else WH.record(n), 6)
    if suffix == "mat":
        io.savemat(path, {"u": u, "y": y})
    elif suffix == "xlsx":
        book = openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet()
        for line in [("u", "y"), *zip(u.tolist(), y.tolist(), strict=True)]:
            sheet.append(line)
        book.save(path)
    else:
        pd.DataFrame({"u": u, "y": y}).to_csv(
            path, sep=" " if suffix == "txt" else ",", index=False
        )
    return (str(path),)


def files():
    def saved(result):
        result.save(path)
        return list(lpem.load(path).params.values())

    def dumped(result):
        path.write_text(json.dumps({"params": result.params, "cov": result.cov.tolist()}))
        return list(json.loads(path.read_text())["params"].values())

    def with_errors(n):
        result = fitted(WH, n)
        result.conf_int()  # the first save would work out the errors, which have their own row
        return (result,)

    path = Path(FOLDER.name) / "result.json"
    name = "`json`, numbers alone"
    yield pair("`save` and `load`", with_errors, saved, name, dumped, 1e-12, True)
    for suffix, name, reader in (
        ("csv", "pandas", pd.read_csv),
        ("csv", "pandas, Arrow", partial(pd.read_csv, engine="pyarrow")),
        ("txt", "pandas", partial(pd.read_csv, sep=" ")),
        ("xlsx", "pandas, Calamine", partial(pd.read_excel, engine="calamine")),
        ("mat", "`loadmat`", io.loadmat),
    ):
        yield pair(
            f"`read`, .{suffix}" + ", beside Arrow" * ("Arrow" in name),
            partial(written, suffix),
            lambda path: lpem.read(path, u="u", y="y").y,
            name,
            lambda path, reader=reader: reader(path)["y"],
            1e-12,
        )


def run(module, *arguments):
    """What a new process prints. Status 3 is lpem's for a fit that did not converge."""
    command, bench = [sys.executable, "-m", module, *arguments], Path(__file__).parents[1]
    # With bytecode kept, as in an installed package, whatever the caller's environment says.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": FOLDER.name}
    done = subprocess.run(command, cwd=bench, env=env, capture_output=True, text=True, check=False)
    if done.returncode not in (0, 3):
        raise RuntimeError(done.stderr)
    done.converged = done.returncode == 0
    return done


def commands():
    def fit(options, data, names):
        def poles(done, path):
            return [json.loads(done.stdout)["params"][name] for name in names]

        arguments = f"--u u --y y --json {options}".split()
        return Job(lambda path: run("lpem", "fit", path, *arguments), data, poles)

    def script(name, data, job, *rest, answer=lambda done, _: json.loads(done.stdout)["poles"]):
        return Job(lambda path: run("baselines.scripts", job, path, *rest), data, answer, name)

    def as_json(chain):
        return json.dumps(chain, default=np.ndarray.tolist)

    data = partial(written, "csv", kind="arx")
    ours = fit("--model arx --order 2 2", data, [n for n in lpem.arx(2, 2).params if ".a" in n])
    yield Row("`lpem fit`, ARX", ours, script("script: pandas, NumPy", data, "arx"))
    data, options = partial(written, "csv"), "--nonlinearity sigmoid --process-noise 1"
    ours = fit(f"--model wh --order 2 2 {options}", data, ["G1.a1", "G1.a2"])
    baseline = script("script: pandas, MINPACK, mean", data, "wh", as_json(WH.chain(0.1)))
    yield Row("`lpem fit`", ours, baseline, 0.15, easier=True)

    model, out = (str(Path(FOLDER.name) / name) for name in ("model.json", "out.csv"))

    def with_model(n):
        fitted(WH, n, initial="zero").save(model)
        return data(n)

    def last_column(*_):
        return pd.read_csv(out).iloc[:, -1]

    def simulate(path):
        return run("lpem", "simulate", model, path, "--u", "u", "--out", out)

    chain = as_json(WH.chain())
    baseline = script("script: pandas, `lfilter`", data, "simulate", chain, out, answer=last_column)
    yield Row("`lpem simulate`", Job(simulate, with_model, last_column), baseline, 0.1)


SECTIONS = {
    "Simulation and prediction": [*simulations(), *predictions(), *likelihoods()],
    "After a fit": [*results()],
    "Files and commands": [*files(), *commands()],
}

"""What a fit returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lpem.blocks.nonlinear import Nonlinearity
from lpem.blocks.tf import TF
from lpem.data.signals import Array
from lpem.estimators.estimate import Estimate
from lpem.inference import bands, design, diagnostics
from lpem.inference.criteria import InformationCriteria, information_criteria
from lpem.inference.information import uncertainty
from lpem.inference.residuals import Residuals, normalised
from lpem.inference.uncertainty import Uncertainty
from lpem.models.base import Reported
from lpem.models.curve.model import Curve
from lpem.models.loss import Loss
from lpem.models.point import Criterion
from lpem.models.search import residuals
from lpem.report import plotting
from lpem.report.comparison import Comparison, compare, compare_curve
from lpem.tables import Table


class ConvergenceWarning(UserWarning):
    """A search ended without reaching a minimum."""


class Summary(str):
    """The text of a report, which a notebook shows as a table."""

    table: Table

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.table.html()


@dataclass(eq=False, repr=False)
class Result:
    """A fitted model, how its search ended, and how far it can be trusted.

    Attributes
    ----------
    model
        The fitted model.
    params : dict
        Name → estimate.
    method : str
        The estimator that ran.
    converged, message, iterations
        How the search on the method's own criterion ended.
    cost : float
        That criterion for each observed sample, without any penalty.
    samples : int
        The number of observed output values.
    initial_states : list of arrays
        One start state for each experiment; empty arrays unless `initial="estimate"`.
    pinned : tuple of str
        The conventions that fix gains and constants that the data cannot place.
    afterwards : tuple of str
        The parameters that the criterion does not contain, fitted afterwards by OL-WQPEM.
    outliers : list of arrays
        For each experiment, the numbers of the samples that the fit set aside as gross outliers.
    """

    model: Any
    params: dict[str, float]
    method: str
    converged: bool
    message: str
    iterations: int
    cost: float
    samples: int
    initial_states: list[Array] = field(default_factory=list)
    pinned: tuple[str, ...] = ()
    afterwards: tuple[str, ...] = ()
    #: The data and the stages of the fit; None in a result that was loaded or is not dynamic.
    estimate: Estimate | None = None
    #: Why `fit_many` could not fit this record, in which case `model` is None.
    error: Exception | None = None
    #: Of the data, if known. It is only kept and saved; `lpem fit` takes it from the file.
    sample_time: float | None = None
    outliers: list[Any] = field(default_factory=list)

    @classmethod
    def of(cls, estimate: Estimate) -> Result:
        """The result of a finished estimate."""
        reported, solution = estimate.model.reported(estimate.records), estimate.solution
        model, initial = reported.model, "zero" if estimate.initial == "zero" else "estimate"
        result = cls(
            model if model.initial == initial else model.with_initial(initial),
            model.parameters.mapping(model.parameters.values),
            estimate.method,
            solution.converged,
            solution.message,
            solution.iterations,
            estimate.cost,
            estimate.records.data.observed,
            reported.states,
            reported.pinned,
            estimate.afterwards,
            estimate,
            outliers=estimate.outliers,
        )
        result._reported = reported
        return result

    @cached_property
    def _reported(self) -> Reported:
        estimate = self._fitted("this")
        return estimate.model.reported(estimate.records)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_reported"}

    # `uncertainty` and `residuals` are computed on first use. A result without an `estimate` has
    # them assigned instead.

    @cached_property
    def uncertainty(self) -> Uncertainty | None:
        """The covariance of the estimate, and what the data cannot tell."""
        if self.estimate is None:
            return None
        return uncertainty(self.estimate, self._reported)

    @property
    def trace(self) -> dict[str, Array]:
        """Name → its value at the start and after each iteration of a likelihood method."""
        trace = self._fitted("trace").trace
        if trace is None:
            raise ValueError(f'only "cpf-saem" and "one-step-ml" keep a trace, not {self.method!r}')
        return dict(
            zip(self.params, np.transpose([self._reported.convert(x) for x in trace]), strict=True)
        )

    @cached_property
    def residuals(self) -> Any:
        """The prediction errors: y − μ for the OE methods, else the innovations e.

        They are shaped like `y`, with NaN where it is missing.
        """
        estimate = self._fitted("residuals")
        criterion = Criterion.OE_QPEM if self.method.startswith("oe") else Criterion.OL_QPEM
        data = estimate.records.data
        errors = residuals(estimate.model, estimate.records, Loss(criterion))
        pairs = zip(data, data.split(errors), strict=True)
        return data.unpack([np.where(np.isnan(one.y), np.nan, own) for one, own in pairs])

    @property
    def stderr(self) -> dict[str, float]:
        """Name → standard error; inf where the data cannot tell."""
        return self._known().stderr

    @property
    def cov(self) -> Array:
        """The covariance of the estimate, in the order of `params`."""
        return self._known().cov

    def conf_int(self, level: float = 0.95) -> dict[str, tuple[float, float]]:
        """Name → `(low, high)`, by Student's quantiles, and cut at the parameter's bounds."""
        parameters = getattr(self.model, "parameters", None)
        bounds = () if parameters is None else (parameters.lower, parameters.upper)
        return self._known().conf_int(np.array(list(self.params.values())), level, *bounds)

    def poles(self, G: TF) -> bands.ComplexBand:
        """The poles of a block of `model`, such as `model.G1`, with their standard errors."""
        return bands.poles(G, self._known())

    def zeros(self, G: TF) -> bands.ComplexBand:
        """The zeros of a block of `model`, with their standard errors."""
        return bands.zeros(G, self._known())

    def frequency_response(self, G: TF, omega: ArrayLike) -> bands.ComplexBand:
        """A block of `model` at `omega`, in radians a sample, with standard errors."""
        return bands.frequency_response(G, omega, self._known())

    def curve(self, f: Nonlinearity, x: ArrayLike) -> bands.Band:
        """A nonlinear block of `model` at `x`, with standard errors."""
        return bands.curve(f, x, self._known())

    def identifiability(self) -> design.Identifiability:
        """Which parameters the mean tells on this input, which need Σ, and which nothing tells."""
        estimate = self._fitted("identifiability")
        return design.identifiability(self.model, estimate.data, estimate.initial)

    @cached_property
    def information_criteria(self) -> InformationCriteria:
        """AIC, AICc and BIC, from the Gaussian likelihood of the innovations. Lower is better."""
        return information_criteria(self._fitted("an information criterion"), len(self.pinned))

    @property
    def aic(self) -> float:
        """Akaike's information criterion."""
        return self.information_criteria.aic

    @property
    def bic(self) -> float:
        """The Bayesian information criterion."""
        return self.information_criteria.bic

    @cached_property
    def normalised(self) -> Residuals:
        """The innovations over their standard deviations, as the tests and plots use them."""
        return normalised(self._fitted("a residual test or plot"))

    def diagnose(self, level: float = 0.05, lags: int | None = None) -> diagnostics.Diagnosis:
        """Test the residuals: whiteness, input, gradient, variance, feedback and forgetting.

        Each test rejects a right model with probability `level`. `lags` is at most 20 by default.
        """
        return diagnostics.diagnose(self.normalised, level, lags)

    def plot(self, channel: int = 0) -> Any:
        """A Matplotlib figure of the fit, the residual tests and the blocks with their bands.

        `lpem.plotting` has each panel as a function that takes an `ax`.
        """
        return plotting.overview(self, channel)

    def plot_trace(self) -> Any:
        """A Matplotlib figure of each parameter over the iterations of a likelihood method."""
        return plotting.trace(self)

    def compare(
        self,
        u: Any,
        y: Any,
        *,
        steps: int | None = None,
        process_noise: bool = True,
        estimate_on: int | None = None,
        skip: int = 0,
        initial: str | None = None,
    ) -> Comparison:
        """Score the model on a record: `.rmse`, `.fit_percent` and `.plot()`.

        Parameters
        ----------
        steps : int, optional
            Compare with the predictor from outputs at least this old, instead of the mean.
        process_noise : bool
            False for a record taken without process noise: compare with the noise-free simulation.
        estimate_on : int, optional
            Only this many outputs may set an unknown start state. By default all may. The
            predictor of `steps` uses every output that is old enough, whatever this says.
        skip : int
            Samples at the start of each experiment that are not scored.
        initial : {"estimate", "periodic", "zero"}, optional
            How the record starts; by default `model.initial`.
        """
        if isinstance(self.model, Curve):
            if (steps, estimate_on, initial) != (None, None, None):
                raise ValueError("steps, estimate_on and initial need a dynamic model")
            return compare_curve(self.model, u, y, skip)
        return compare(
            self.model, u, y, steps=steps, process_noise=process_noise, estimate_on=estimate_on,
            skip=skip, initial=initial,
        )  # fmt: skip

    def summary(self) -> Summary:
        """A table of the estimates and their standard errors, with how the search ended."""
        table = self._table()
        summary = Summary(table.text())
        summary.table = table
        return summary

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model, the estimates and their covariance as JSON, for `lpem.load`.

        The file holds no data and no code. It is replaced whole or not at all.
        """
        from lpem.io.saving import write_result

        write_result(self, path)

    def __repr__(self) -> str:
        state = "converged" if self.converged else "NOT CONVERGED"
        values = ", ".join(f"{name}={value:.6g}" for name, value in self.params.items())
        return f"<Result of {self.method}, {state}, cost {self.cost:.6g}: {values}>"

    def _repr_html_(self) -> str:
        return self._table().html()

    def _known(self) -> Uncertainty:
        if self.uncertainty is None:
            raise ValueError(f"this result has no standard errors: {self.message}")
        return self.uncertainty

    def _fitted(self, what: str) -> Estimate:
        if self.estimate is None:
            raise ValueError(f"{what} needs the data of a dynamic fit, which this result lacks")
        return self.estimate

    def _table(self) -> Table:
        count = len(self.initial_states)
        title = [
            f"{type(self.model).__name__} by {self.method.upper()}, {self.samples} samples"
            + (f" in {count} experiments" if count > 1 else ""),
            f"cost {self.cost:.6g} after {self.iterations} iterations",
            self.message if self.converged else f"NOT CONVERGED: {self.message}",
        ]
        uncertainty, bounded = self.uncertainty, self._at_bounds()
        stderr = {} if uncertainty is None else uncertainty.stderr
        rows = [
            [
                name + " *" * (name in self.afterwards),
                f"{value:.6g}",
                f"{stderr[name]:.2g}" if stderr else "",
                "at a bound" if name in bounded else "",
            ]
            for name, value in self.params.items()
        ]
        notes = [f"Pinned: {pin}." for pin in self.pinned]
        if count := sum(map(len, self.outliers)):
            first = [
                f"{t}" + f" of experiment {i}" * (len(self.outliers) > 1)
                for i, own in enumerate(self.outliers)
                for t in own[:10]
            ]
            notes.append(
                f"Outliers set aside: {count}, at {', '.join(first[:10])}{', ...' * (count > 10)}."
            )
        if self.afterwards:
            notes.insert(0, "* Not in the criterion: fitted afterwards by OL-WQPEM.")
        if uncertainty is not None and uncertainty.unidentified:
            notes.append(f"The data cannot tell: {', '.join(uncertainty.unidentified)}.")
        return Table(title, ["parameter", "estimate", "std. error", ""], rows, notes)

    def _at_bounds(self) -> set[str]:
        parameters = getattr(self.model, "parameters", None)
        if parameters is None:
            return set()
        rows = zip(self.params.items(), parameters.lower, parameters.upper, strict=True)
        return {name for (name, value), *ends in rows if value in ends}


def load(path: str | PathLike[str], functions: Any = None) -> Result:
    """The result that `Result.save` wrote, without its data. No code in the file is run.

    Parameters
    ----------
    path : path
    functions : mapping, list or callable, optional
        For a model that holds your own functions: those functions again, under their own names
        or those of their arguments, such as `{"mean": ..., "cov": ...}`.

    Examples
    --------
    >>> import lpem
    >>> def line(x, p):
    ...     return p["slope"] * x
    >>> path = getfixture("tmp_path") / "line.json"
    >>> lpem.nls(line, [1, 2, 3], [2.1, 3.9, 6.0], {"slope": 1}).save(path)
    >>> load(path, functions=line).model([10]).round(1)
    array([19.9])
    """
    from lpem.io.saving import read_result

    fields, uncertainty = read_result(path, functions)
    result = Result(**fields)
    result.uncertainty = uncertainty
    return result

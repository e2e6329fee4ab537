"""What an input can tell about a model, before any output is measured."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import qr

from lpem.estimators import auto, pem, roles
from lpem.estimators.criterion.pieces import Replicas
from lpem.estimators.criterion.subspace import selection
from lpem.estimators.estimate import Estimate, Stage
from lpem.estimators.influence import Gauge, Influence, Scores, column_scale
from lpem.estimators.solving.solver import Linearisation, Solution
from lpem.inference.covariance import gauge_of, sandwich
from lpem.inference.uncertainty import Uncertainty
from lpem.models.base import Model
from lpem.models.chain import Chain
from lpem.models.point import Criterion
from lpem.signals import Array, Data, Experiment, Seed, as_data, check_choice, generator
from lpem.tables import Table

_METHODS = {criterion.method: criterion for criterion in Criterion}
#: Samples to simulate for a covariance, by chains and by other models; and the most records.
_SAMPLES, _DEAR_SAMPLES, _RECORDS = 2**19, 2**16, 1000
_BLOCKS = 2**15
#: A parameter needs Σ if the mean alone leaves its standard error this many times larger.
_WEAK = 10


def asymptotic_cov(model: Model, u: Any, method: str, initial: str | None, rng: Seed) -> Array:
    """See `Model.asymptotic_cov`."""
    check_choice(method, "method", ("auto", *_METHODS))
    inputs = as_data(u)
    wanted = _SAMPLES if isinstance(model, Chain) else _DEAR_SAMPLES
    copies = min(-(-wanted // sum(map(len, inputs))), max(_RECORDS // len(inputs), 1))
    estimate = _simulated(model, inputs, initial, copies, rng)
    return sandwich(replace(estimate, stages=_stages(estimate, method)), _BLOCKS).cov * copies


@dataclass(frozen=True, eq=False, repr=False)
class Identifiability(Mapping[str, str]):
    """Name → what tells that parameter: "mean", "covariance" or "nothing". Prints as a table."""

    #: The uncertainty that μ alone, and that μ with Σ, would leave if y were Gaussian.
    from_mean: Uncertainty
    from_both: Uncertainty

    def __getitem__(self, name: str) -> str:
        mean, both = self.from_mean.stderr[name], self.from_both.stderr[name]
        return "nothing" if np.isinf(both) else "covariance" if mean > _WEAK * both else "mean"

    def __iter__(self) -> Iterator[str]:
        return iter(self.from_both.names)

    def __len__(self) -> int:
        return len(self.from_both.names)

    @property
    def hidden_from_mean(self) -> list[dict[str, float]]:
        """Independent changes of the parameters that leave μ as it is."""
        return _combinations(self.from_mean)

    @property
    def hidden(self) -> list[dict[str, float]]:
        """Independent changes of the parameters that leave both μ and Σ as they are."""
        return _combinations(self.from_both)

    def _table(self) -> Table:
        mean, both = self.from_mean.stderr, self.from_both.stderr
        rows = [(name, by, f"{mean[name]:.2g}", f"{both[name]:.2g}") for name, by in self.items()]
        notes = [
            f"{what} the change " + ", ".join(f"{name} {by:+.3g}" for name, by in change.items())
            for what, changes in (
                ("The mean cannot see", self.hidden_from_mean),
                ("Nothing can see", self.hidden),
            )
            for change in changes
            if len(change) > 1
        ]
        header = ("parameter", "told by", "std. error from μ", "from μ and Σ")
        return Table(["What this input can tell, near these values"], header, rows, notes)

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()


def identifiability(model: Model, inputs: Data, initial: str | None) -> Identifiability:
    """See `Model.identifiability`."""
    noisy = getattr(model, "has_covariance", True)
    estimate = _simulated(model, inputs, initial, 1, 0, noisy)
    information = partial(_information, estimate, gauge_of(estimate))
    if noisy:
        from_mean = information(Criterion.OE_WQPEM, estimate.weight())
        return Identifiability(from_mean, information(Criterion.OL_WQPEM, None))
    unit = information(Criterion.OE_QPEM, None)
    return Identifiability(unit, unit)


def _information(
    estimate: Estimate, gauge: Gauge, criterion: Criterion, weight: Any
) -> Uncertainty:
    theta, longest = estimate.theta, max(map(len, estimate.data))
    R = Scores.of(estimate.objective(criterion, weight), theta, longest).R
    everything = np.eye(len(theta))
    # Scores whose outer product is the information turn the sandwich into its inverse.
    terms, blind = Influence(np.zeros_like(R), gauge.pin(everything)).after(
        R, R, gauge.project(everything, column_scale(R))
    )
    names = estimate.model.parameters.names
    return Uncertainty(names, terms.T @ terms, blind, np.full(len(theta), np.inf))


def _combinations(uncertainty: Uncertainty) -> list[dict[str, float]]:
    """The blind directions, each with one parameter of its own that changes by 1."""
    blind = uncertainty.blind
    if not len(blind):
        return []
    scale = column_scale(blind)
    own = np.sort(qr(blind / scale, mode="r", pivoting=True)[1][: len(blind)])
    rows = np.linalg.lstsq(blind[:, own] / scale[own], blind / scale, rcond=None)[0]
    rows = rows * (np.abs(rows) > 1e-4) * scale / scale[own, None]
    return [{n: x for n, x in zip(uncertainty.names, r.tolist(), strict=True) if x} for r in rows]


def _simulated(
    model: Model, inputs: Data, initial: str | None, copies: int, rng: Seed, noise: bool = True
) -> Estimate:
    """The model at its current values, with that many realisations of each experiment as data."""
    model, initial = model.adapted(inputs), model.check_initial(initial)
    model, draws = roles.with_theta(model, model.theta()), generator(rng, "design")
    records = (
        Experiment(e.u, model.realise(e, initial, draws if noise else None))
        for _ in range(copies)
        for e in inputs
    )
    data = Replicas(tuple(records), copies=copies)
    if hasattr(model, "with_noise_only"):
        model = model.with_noise_only(Data(data.experiments[:1]), initial)
    return Estimate(model, data, initial, "")


def _stages(estimate: Estimate, method: str) -> tuple[Stage, ...]:
    """The solver runs that `method` would make, all ending at the true values."""
    theta, model = estimate.theta, estimate.model
    solution = Solution(theta, Linearisation(np.nan, theta, theta), True, "", 0)

    def stage(criterion: Criterion, basis: Array) -> Stage:
        weight = estimate.weight() if criterion is Criterion.OE_WQPEM else None
        return Stage(criterion, weight, basis, solution)

    everything = stage(Criterion.OL_WQPEM, np.eye(len(theta)))
    if method == "ol-wqpem" or (method == "auto" and not auto.has_two_stages(estimate)):
        return (everything,)
    if method == "auto":
        second = stage(Criterion.OE_WQPEM, everything.basis)
        return everything, second._replace(share=np.empty(0))
    if method == "ol-qpem":
        rays, held = pem.scalings(estimate)
        return stage(Criterion.OL_QPEM, selection(~held)), stage(Criterion.OL_WQPEM, rays)
    outside, colours = roles.noise_only(model), roles.process_colours(model)
    first, main = (
        stage(c, selection(~(outside | colours))) for c in (Criterion.OE_QPEM, _METHODS[method])
    )
    noise = outside | colours | (roles.process_variances(model) & colours.any())
    last = (stage(Criterion.OL_WQPEM, selection(outside)),) if method == "oe-qpem" else ()
    return first, stage(Criterion.OL_WQPEM, selection(noise)), main, *last

"""What an input can tell about a model, before any output is measured."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import qr

from lpem.data.signals import Array, Data, Experiment, Seed, as_data, check_choice, generator
from lpem.estimators.estimate import Estimate, Options
from lpem.estimators.methods import METHODS, resolved
from lpem.inference.covariance import Sandwich
from lpem.inference.information import converted, uncertainty
from lpem.inference.uncertainty import Uncertainty
from lpem.models.base import Model
from lpem.models.loss import Loss, ModelWeight
from lpem.models.point import Criterion
from lpem.models.records import Records
from lpem.models.search import Settings, bind
from lpem.solve.rank import column_scale, invert
from lpem.tables import Table

#: Samples to simulate for a covariance, by closed forms and by other models; and the most records.
_SAMPLES, _DEAR_SAMPLES, _RECORDS = 2**19, 2**16, 1000
#: A parameter needs Σ if the mean alone leaves its standard error this many times larger.
_WEAK = 10


def asymptotic_cov(model: Model, u: Any, method: str, initial: str | None, rng: Seed) -> Array:
    """See `Model.asymptotic_cov`."""
    check_choice(method, "method", ("auto", *(criterion.method for criterion in Criterion)))
    inputs = as_data(u)
    wanted = _SAMPLES if model.splittable else _DEAR_SAMPLES
    copies = min(-(-wanted // sum(map(len, inputs))), max(_RECORDS // len(inputs), 1))
    model, data, initial = _simulated(model, inputs, initial, copies, rng)
    options = Options(Settings(max_iter=0), replicas=True)  # every stage ends at the true values
    estimate = Estimate(model, data, initial, resolved(method, model, options), options)
    METHODS[estimate.method](estimate)
    return uncertainty(estimate, estimate.model.reported(estimate.records, False)).cov * copies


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
    model, data, initial = _simulated(model, inputs, initial, 1, 0, model.has_covariance)
    model = model.centred(data, initial).start_values(data, initial)[0]
    records = Records.of(model, data, initial, False)
    model = model.frozen(records.data, initial, model.has_covariance)
    information = partial(_information, model, records)
    if model.has_covariance:
        from_mean = information(
            Loss(Criterion.OE_WQPEM, ModelWeight(model, initial, records.starts))
        )
        return Identifiability(from_mean, information(Loss(Criterion.OL_WQPEM)))
    unit = information(Loss(Criterion.OE_QPEM))
    return Identifiability(unit, unit)


def _information(model: Model, records: Records, loss: Loss) -> Uncertainty:
    theta = model.parameters.coordinates
    root, blind = invert(bind(model, records, loss, np.arange(len(theta))).sharp(theta).R)
    return converted(Sandwich(root @ root.T, blind, np.inf), model.reported(records, False))


def _combinations(uncertainty: Uncertainty) -> list[dict[str, float]]:
    """The blind directions, each with one parameter of its own that changes by 1."""
    blind = uncertainty.plain_blind
    if not len(blind):
        return []
    scale = column_scale(blind)
    own = np.sort(qr(blind / scale, mode="r", pivoting=True)[1][: len(blind)])
    rows = np.linalg.lstsq(blind[:, own] / scale[own], blind / scale, rcond=None)[0]
    rows = rows * (np.abs(rows) > 1e-4) * scale / scale[own, None]
    return [{n: x for n, x in zip(uncertainty.names, r.tolist(), strict=True) if x} for r in rows]


def _simulated(
    model: Model, inputs: Data, initial: str | None, copies: int, rng: Seed, noise: bool = True
) -> tuple[Model, Data, str]:
    """The model at its current values, with that many realisations of each experiment as data."""
    model, initial = model.adapted(inputs), model.check_initial(initial)
    model, draws = model.with_coordinates(model.coordinates()), generator(rng, "design")
    records = (
        Experiment(e.u, model.realise(e, initial, draws if noise else None))
        for _ in range(copies)
        for e in inputs
    )
    return model, Data(tuple(records)), initial

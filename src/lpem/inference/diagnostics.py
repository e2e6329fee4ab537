"""Tests of a fitted model against its own residuals."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lpem.data.signals import Array, check_count
from lpem.inference.correlation import lagged, orthonormal, uncorrelated, whitened
from lpem.inference.residuals import Residuals
from lpem.inference.uncertainty import check_level
from lpem.tables import Table

MAX_LAGS = 200
_SAMPLES_PER_LAG = 25
_VARIANCE_TERMS = 4
#: The start is remembered if its energy in the second half is this share of the second quarter's.
_PERSISTENCE = 0.1

_MEANING = {
    "whiteness": "the innovations are correlated in time: raise the order of the noise or of G",
    "input": "the input explains part of the innovations: check orders and delays",
    "gradient": "a model of higher order would predict better",
    "variance": "the variance follows the input: process noise is missing or misplaced",
    "feedback": "later inputs follow the innovations: the loop is closed, and only linear "
    "models with a good noise model stay unbiased",
    "forgetting": "the predictor does not forget its start: a pole, or a zero of the noise "
    "model, is on or near the unit circle",
}


class Check(NamedTuple):
    """One test. `pvalue` is NaN where there is none; `passed` is then the only verdict."""

    statistic: float
    dof: int
    pvalue: float
    passed: bool


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Mapping[str, Check]):
    """Name → `Check`, for each test that applies. Prints as a table."""

    checks: dict[str, Check]
    level: float
    #: How many samples the tests used.
    samples: int

    def __getitem__(self, name: str) -> Check:
        return self.checks[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.checks)

    def __len__(self) -> int:
        return len(self.checks)

    @property
    def failed(self) -> tuple[str, ...]:
        """The tests that reject the model, each at `level`."""
        return tuple(name for name, check in self.items() if not check.passed)

    @property
    def passed(self) -> bool:
        """Whether no test rejects the model."""
        return not self.failed

    def _table(self) -> Table:
        rows = [
            (
                name,
                f"{check.statistic:.3g}",
                str(check.dof or ""),
                "" if np.isnan(check.pvalue) else f"{check.pvalue:.2g}",
                "ok" if check.passed else "FAILED",
            )
            for name, check in self.items()
        ]
        notes = [f"{name}: {_MEANING[name]}" for name in self.failed]
        if "whiteness" not in self:
            notes.append("the residuals are too few or too small for statistical tests")
        title = f"Residual tests on {self.samples} samples, each at level {self.level:g}"
        return Table([title], ("test", "statistic", "dof", "p-value", "verdict"), rows, notes)

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()


def diagnose(residuals: Residuals, level: float = 0.05, lags: int | None = None) -> Diagnosis:
    """Run every test that applies. Output channels are tested one by one, at a shared level."""
    level, samples = check_level(level), sum(map(len, residuals.errors))
    if lags is None:
        lags = min(max(samples // _SAMPLES_PER_LAG, 2), 20)
    lags = check_count(lags, "lags", 1, min(MAX_LAGS, max(samples // 4, 2)))
    found: dict[str, list[tuple[float, int, float]]] = {}
    for channel in range(0 if residuals.exact else residuals.errors[0].shape[1]):
        for name, outcome in _tests(residuals, channel, lags):
            if outcome[1]:
                found.setdefault(name, []).append(outcome)
    checks = {}
    for name, outcomes in found.items():
        statistic, dof, least = min(outcomes, key=lambda outcome: outcome[2])
        pvalue = min(least * len(outcomes), 1.0)
        checks[name] = Check(statistic, dof, pvalue, pvalue >= level)
    persistence = residuals.persistence
    checks["forgetting"] = Check(persistence, 0, np.nan, persistence < _PERSISTENCE)
    return Diagnosis(checks, level, samples)


def _tests(
    residuals: Residuals, channel: int, lags: int
) -> Iterator[tuple[str, tuple[float, int, float]]]:
    errors = np.vstack(residuals.errors)[:, channel]
    seen = np.vstack(residuals.seen)[:, [channel]]
    gradients = orthonormal(np.vstack([g[:, channel] for g in residuals.gradients]))
    inputs, ny = residuals.inputs, residuals.errors[0].shape[1]

    missing, ends = np.flatnonzero(seen == 0), np.cumsum([len(e) for e in residuals.errors])[:-1]

    def copies(signals: Sequence[Array], shifts: Iterable[int]) -> Array:
        instruments = lagged(signals, shifts)
        instruments[missing] = 0
        return instruments

    own_lags = range(1, 1 + max(lags // ny, 2))
    white = np.column_stack([whitened(e) for e in np.vstack(residuals.errors).T])
    null = white[:, channel], copies(np.split(white, ends), own_lags)
    yield (
        "whiteness",
        uncorrelated(errors, gradients, copies(residuals.errors, own_lags), lags, null),
    )
    if nu := inputs[0].shape[1]:
        reach = max(lags // nu, 2)
        # The lags lie around each input's delay, if that is beyond the first of them.
        shifts = [max(residuals.delay(channel, i) - reach // 2, 0) for i in range(nu)]
        past = copies([_later(u, shifts) for u in inputs], range(reach))
        yield "input", uncorrelated(errors, gradients, past, lags)
        # A coloured input's future resembles its past, which must not pass for feedback.
        known = orthonormal(
            np.hstack([gradients, past, *[copies(inputs, range(reach))] * any(shifts)])
        )
        yield (
            "feedback",
            uncorrelated(errors, known, copies(inputs, range(-max(reach // 2, 2), 0)), lags),
        )
    # Delayed gradients are the gradients of the coefficients that a higher order would add.
    yield (
        "gradient",
        uncorrelated(errors, gradients, copies(np.split(gradients, ends), (1, 2)), lags),
    )
    if nu:
        by_variance = np.vstack([g[:, channel] for g in residuals.variance_gradients])
        known = orthonormal(np.hstack([seen, by_variance]))
        features = copies([_variance_features(x) for x in residuals.drivers], range(3))
        yield "variance", uncorrelated(errors**2 - seen[:, 0], known, features, _VARIANCE_TERMS)


def _later(u: Array, shifts: list[int]) -> Array:
    return np.hstack([lagged([u[:, [i]]], [shift]) for i, shift in enumerate(shifts)])


def _variance_features(x: Array) -> Array:
    """Bounded odd and even functions of the signals that could set the gain of a disturbance."""
    return np.hstack([np.tanh(x), np.exp(-x * x)])

"""The function that a solver calls. Each evaluation leans on the best one before it."""

from __future__ import annotations

import math
from functools import partial

from lpem.estimators.criterion.compression import Preconditioner
from lpem.estimators.criterion.states import States
from lpem.estimators.criterion.subspace import Subspace
from lpem.estimators.criterion.terms import Terms, Total
from lpem.estimators.solving.solver import Linearisation
from lpem.models.base import Model
from lpem.signals import Array

_LONG = 10_000  # samples from which a wasted pass costs more than settling the states first
_OVERRULED = 8  # steps that their slopes may pass although the value rose


class Descent:
    """The criterion over `space`. The start states follow θ, and take a step of their own too."""

    #: The best evaluation, where it was made, and the value that the solver was given for it.
    best: Total
    phi: Array | None = None
    value: float
    #: The value at the start.
    first: float

    def __init__(self, model: Model, terms: Terms, space: Subspace, states: States | None) -> None:
        self.model, self.terms, self.space, self.states = model, terms, space, states
        self.frame: Preconditioner | None = None
        self.allowance = _OVERRULED

    def __call__(self, phi: Array) -> Linearisation:
        evaluate = partial(self.terms.total, self.model, self.space.theta(phi), self.space.basis)
        if self.phi is None:
            total = evaluate(None, self.states)
            if total.pivot < 1e-6:
                total = evaluate(Preconditioner.inverting(total.at.R), self.states)
                self.frame = total.frame
            self.first = total.at.value
            self._keep(total, phi, total.at.value)
            return self._offered(total.at, total.at.value)
        step, shares = phi - self.phi, self.best.shares
        if self.states is None or shares is None:
            total = evaluate(self.frame, None)
        else:
            lanes = step if self.best.frame is None else self.best.frame.U @ step
            z = shares.z + lanes @ shares.slope[:, 1:]
            if self.terms.samples > _LONG * len(z):
                total = evaluate(self.frame, self.states.at(z), settled=True)
            else:  # the states' own pending step usually makes a search for them needless
                total = evaluate(self.frame, self.states.at(z + shares.slope[:, 0]))
                if self._unsettled(total):
                    known = total.shares if total.frame is self.frame else None
                    total = evaluate(self.frame, self.states.at(z), settled=True, known=known)
        value = total.at.value if self.terms.monotone else self._judged(total.at, step)
        if value < self.value:
            self._keep(total, phi, value)
        return self._offered(total.at, value)

    def _offered(self, at: Linearisation, value: float) -> Linearisation:
        """`at` with this value. A difference of sums of squares must not promise more than all."""
        if self.terms.monotone:
            return at
        promised = 0.0 if self.terms.likelihood else float(at.z @ at.z)
        if promised <= max(value, 0.0):
            return at._replace(value=value)
        share = math.sqrt(value / promised)
        return Linearisation(value, at.z * share, at.R / (share or 1.0))

    def _keep(self, total: Total, phi: Array, value: float) -> None:
        self.best, self.phi, self.value = total, phi, value
        if total.pivot < 1e-3:
            self.frame = Preconditioner.inverting(total.at.R)

    def _unsettled(self, total: Total) -> bool:
        """Whether better states would change the verdict on a trial, or the next step."""
        value, z, _ = total.at
        pending, best = self.terms.unsettled(total), self.best.at.value
        if value >= best:
            return value - 10 * (pending + self.terms.unsettled(self.best)) < best
        return pending > self.terms.slack * self.terms.unit(value) + float(z.dot(z))

    def _judged(self, after: Linearisation, step: Array) -> float:
        """The value for the solver, where the best one may have been too low by luck.

        The slopes at the two ends of a short step judge it better than the values there do.
        """
        before = self.best.at
        there, back = before.R @ step, after.R @ step
        change = after.value - before.value
        unit = self.terms.unit(before.value)
        # Without a limit, values and slopes in turn could lead round in a circle, ever downhill.
        if there @ there + back @ back < 2 * unit and self.allowance > 0:
            actual, change = change, float(before.z @ there + after.z @ back)
            self.allowance -= change < 0 < actual
        if self.terms.likelihood or not before.value:
            return self.value + change
        return self.value * max(1 + change / before.value, 0.0)

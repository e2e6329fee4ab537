"""Values of a chain's parameters that are being filled in, block by block."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np

from lpem._core.linear.poles import decay_rate
from lpem.blocks.nonlinear import Nonlinearity
from lpem.blocks.param import Coefficient, Param, has_param
from lpem.blocks.shift import MAX_ORDER, Shifted
from lpem.blocks.tf import TF
from lpem.data.signals import Array
from lpem.models.chain.centres import group_of
from lpem.models.chain.layout import own_order
from lpem.models.chain.start import approximation

if TYPE_CHECKING:
    from lpem.models.chain.model import Chain

C = TypeVar("C", bound="Chain")


class Draft(Generic[C]):
    """Only parameters without a value are set, and always within their bounds."""

    def __init__(self, model: C) -> None:
        self.template, self.parameters = model, model.parameters
        self.theta, self.local = self.parameters.coordinates.copy(), self.parameters.local.copy()
        self.curves: list[Nonlinearity] = [*model.structure.f0, *model.structure.f]

    def copy(self) -> Draft[C]:
        """One that goes on from here by itself."""
        other = copy.copy(self)
        other.theta, other.local, other.curves = (
            self.theta.copy(),
            self.local.copy(),
            self.curves[:],
        )
        return other

    def model(self) -> C:
        """The model with the values so far."""
        return self.template.with_coordinates(self.theta.copy(), self.local.copy(), self.curves)

    def values(self, terms: Sequence[Coefficient]) -> Array:
        """Those of some terms; NaN where there is none yet."""
        index, theta = self.parameters.index, self.theta
        return np.array(
            [c.shift + c.gain * theta[index[c.name]] if isinstance(c, Param) else c for c in terms]
        )

    def knows(self, terms: Sequence[Coefficient]) -> bool:
        """Whether all of these terms have values."""
        return not np.count_nonzero(np.isnan(self.values(terms)))

    def set(self, terms: Sequence[Coefficient], values: Sequence[float] | Array) -> None:
        """Give these terms these values."""
        p, theta = self.parameters, self.theta
        for c, value in zip(terms, np.asarray(values).tolist(), strict=True):
            if isinstance(c, Param) and c.gain and theta[i := p.index[c.name]] != theta[i]:
                theta[i] = min(max((value - c.shift) / c.gain, p.lower[i]), p.upper[i])

    def allowed(self, terms: Sequence[Coefficient], values: Array) -> Array:
        """What `set` would make of these values, given the ties and the bounds."""
        if all(not isinstance(c, Param) or c.automatic for c in terms):
            return values
        trial = self.copy()
        trial.set(terms, values)
        return trial.values(terms)

    def forget(self, terms: Sequence[Coefficient]) -> None:
        """Take the values of these terms away."""
        used = self.parameters.used_by(terms)
        self.theta[used], self.local[used] = np.nan, False

    def polynomials(self, G: TF) -> tuple[Shifted, Shifted]:
        """The numerator and the denominator of a filter of the structure."""
        num, den = (
            Shifted(
                self.values(terms),
                float(
                    isinstance(terms[-1], Param)
                    and self.local[self.parameters.index[terms[-1].name]]
                ),
            )
            for terms in (G.num_terms, (1.0, *G.den_terms))
        )
        return num, den

    def set_polynomial(self, terms: Sequence[Coefficient], wanted: Shifted, centre: bool) -> bool:
        """Set a filter's polynomial, about q = 1 if `centre` and it can be; say whether it is."""
        if centre and (group := group_of(self.template, terms)):
            if np.isnan(self.theta[group.indices]).all():
                self.theta[group.indices] = wanted.about(1.0)[len(group.lead) :]
                self.local[group.indices] = True
            if self.local[group.indices[-1]]:
                return True
        self.set(terms, wanted.about(0.0))
        return False

    def set_filter(self, G: TF, num: Shifted, den: Shifted, centre: bool | None = None) -> None:
        """Set a filter: about q = 1 if `centre`, and by default if its poles crowd there."""
        centre = is_crowded(G, den) if centre is None else centre and own_order(G) <= MAX_ORDER
        centred = self.set_polynomial((1.0, *G.den_terms), den, centre)
        self.set_polynomial(G.num_terms, num, centred)

    def keep_stable(self, G: TF) -> None:
        """Where fixed coefficients or ties have left a filter unstable, try its poles at zero."""
        if has_param(G.den_terms) and decay_rate(*self.polynomials(G)[1]) <= 0:
            self.forget(G.den_terms)
            self.set(G.den_terms, np.zeros(G.na))


def is_crowded(G: TF, den: Shifted) -> bool:
    """Whether a filter with this denominator needs powers of δ, and can have them."""
    return own_order(G) <= MAX_ORDER and approximation.is_crowded(den)


def with_given_values(model: C) -> Draft[C]:
    """The draft of a fit's start. An unstable guess drops the guesses for all the filters."""
    draft, links = Draft(model), model.structure
    if np.isnan(draft.theta).all():
        return draft
    known = [
        (G, draft.polynomials(G))
        for G in links.filters()
        if has_param(G.den_terms) and draft.knows(G.den_terms)
    ]
    if any(decay_rate(*den) <= 0 for _, (_, den) in known):
        draft.forget([c for G in links.filters() for c in G.terms])
    for G, (num, den) in known:
        if not den.centre and is_crowded(G, den) and draft.knows(G.terms):
            draft.forget(G.terms)
            draft.set_filter(G, num, den)
    return draft

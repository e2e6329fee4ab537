"""What each parameter is for, as boolean masks over θ."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from lpem.blocks.param import Coefficient, Param
from lpem.models.base import Model
from lpem.models.chain import Chain
from lpem.signals import Array

Mask: TypeAlias = NDArray[np.bool_]
M = TypeVar("M", bound=Model)


def with_theta(model: M, theta: Array) -> M:
    """A copy with the values θ, in which NaN is no value."""
    pairs = zip(model.parameters.names, theta.tolist(), strict=True)
    return model.valued({name: value if value == value else None for name, value in pairs})


def used_by(model: Model, terms: Iterable[Coefficient]) -> Mask:
    """The parameters among `terms`."""
    mask = np.zeros(len(model.parameters), dtype=bool)
    for term in terms:
        if isinstance(term, Param):
            mask[model.parameters.index[term.name]] = True
    return mask


def noise_only(model: Model) -> Mask:
    """The parameters that μ does not contain, as far as the model knows."""
    mask = getattr(model, "noise_only", None)
    return used_by(model, ()) if mask is None else mask


def variances(model: Model) -> Mask:
    """The variances and covariances of a chain's noises."""
    noises = (*model.links.w, *model.links.v) if isinstance(model, Chain) else ()
    return used_by(model, (term for noise in noises for term in noise.var_terms))


def process_variances(model: Model) -> Mask:
    """The variances and covariances of a chain's process noise."""
    noises = model.links.w if isinstance(model, Chain) else ()
    return used_by(model, (term for noise in noises for term in noise.var_terms))


def masked_variances(model: Model) -> Mask:
    """Those of the process noise if every f has free parameters, which can mimic its smoothing."""
    free = isinstance(model, Chain) and all(used_by(model, f.terms).any() for f in model.links.f)
    return process_variances(model) & free


def process_colours(model: Model) -> Mask:
    """Coefficients of a process noise's filter that μ cannot tell from its free variance."""
    if not isinstance(model, Chain):
        return used_by(model, ())
    terms = list(model.terms)
    for noise in model.links.w:
        if isinstance(noise.terms[0], Param):
            for term in noise.terms[len(noise.var_terms) :]:
                terms.remove(term)
    return ~used_by(model, terms)


def has_process_noise(model: Model) -> bool:
    """False only for a chain without w."""
    return not isinstance(model, Chain) or bool(model.links.w)


def has_white_errors(model: Model) -> bool:
    """Whether y − μ is white with one constant variance, so that all four estimators agree."""
    return (
        isinstance(model, Chain)
        and not model.links.w
        and len(model.links.offset) <= 1
        and model.ny in (1, None)
        and all(noise.white for noise in model.links.v)
    )

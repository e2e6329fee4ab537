"""Start values, found from the data alone."""

from __future__ import annotations

from collections.abc import Sequence

from lpem.estimators.starts import general, linear
from lpem.estimators.starts.chain import chain_start
from lpem.estimators.starts.noise import chain_noise_start
from lpem.models.base import Model
from lpem.models.chain import Chain
from lpem.models.general import GeneralModel
from lpem.models.linear import LinearModel
from lpem.signals import Array, Data


def candidates(model: Model, data: Data, initial: str) -> Sequence[Model]:
    """Copies of `model` in which every parameter of the mean has a value, best first.

    Values that the model already has are kept.
    """
    if isinstance(model, LinearModel):
        return linear.candidates(model, data, initial)
    if isinstance(model, Chain):
        return [chain_start(model, data, initial)[0]]
    if isinstance(model, GeneralModel):
        return general.candidates(model, data, initial)
    return [model]


def candidates_with_states(
    model: Model, data: Data, initial: str
) -> Sequence[tuple[Model, list[Array] | None]]:
    """The `candidates`, each with its start states if the search has found them."""
    if isinstance(model, Chain) and not isinstance(model, LinearModel):
        return [chain_start(model, data, initial)]
    return [(one, None) for one in candidates(model, data, initial)]


def noise_start(
    model: Model,
    data: Data,
    initial: str,
    starts: Sequence[Array] | None = None,
    *,
    renew: bool = False,
) -> Model:
    """`model`, whose mean fits the data, with its missing noise parameters from the residuals.

    The mean stays as it is, unless `renew` is set. Then the process noise, of which a mean says
    little, is estimated afresh, and the nonlinearity makes up for the change.
    """
    if isinstance(model, Chain):
        return chain_noise_start(model, data, initial, starts, renew)
    if isinstance(model, GeneralModel):
        return general.noise_start(model, data, initial, starts)
    return model

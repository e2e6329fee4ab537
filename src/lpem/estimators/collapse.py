"""First samples that make the OL-WQPEM criterion unbounded.

Until process noise reaches y, only v disturbs it. If the offset or a start state can fit those few
samples exactly, log λ falls without end as v's variance goes to zero, whatever the rest of the
record says. Such a fit is run again without them.
"""

from __future__ import annotations

import numpy as np

from lpem.errors import Infeasible
from lpem.estimators import roles
from lpem.estimators.estimate import Estimate
from lpem.models.point import Criterion
from lpem.models.state_space import StateSpace
from lpem.signals import Data, Experiment

_HEAD = 256
_COLLAPSED = 1e-7  # λ at the start of a record, over its typical value


def without_collapsed(fitted: Estimate) -> Data | None:
    """The data with the first samples that `fitted` holds certain marked missing; None if none."""
    model, theta = fitted.model, fitted.theta
    runs = {s.role for s in fitted.stages if s.criterion is Criterion.OL_WQPEM}
    chain = roles.variances(model).any() and roles.has_process_noise(model) and runs - {"noise"}
    if not (chain or (isinstance(model, StateSpace) and model.Q.any() and runs)):
        return None
    experiments = list(fitted.data)
    try:
        point = model.at(theta, fitted.initial)
        for i, one in enumerate(experiments):
            start = None if fitted.starts is None else fitted.starts[i]
            var = point.innovations(one.head(_HEAD), start, False, True)[1].value
            certain = np.logical_and.accumulate(var < _COLLAPSED * np.median(var, axis=0))
            if certain.any():
                y = one.y.copy()
                y[: len(certain)][certain] = np.nan
                experiments[i] = Experiment(one.u, y)
            elif i == 0:  # the experiments share their noise model
                return None
    except Infeasible:
        return None
    return Data(tuple(experiments), fitted.data.listed)

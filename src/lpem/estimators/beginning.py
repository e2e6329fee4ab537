"""Whether the records start mid-run or in some simpler way, by their marginal likelihood."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from statistics import fmean

import numpy as np

from lpem._core.linear.burg import autoregression
from lpem.data.signals import Data, Mask
from lpem.errors import Infeasible
from lpem.models.base import Model
from lpem.models.loss import Loss
from lpem.models.point import Criterion
from lpem.models.records import Records
from lpem.models.search import Settings, Stage, evaluated, minimise, typical_residuals

#: How much worse a start may promise to be than the best, in deviance, and still get a search.
_HOPEFUL = 10.0
_PATIENCE = 40  # iterations


def likeliest_beginning(
    stage: Stage, data: Data, searched: Mask, tolerance: float, settings: Settings
) -> Stage:
    """`stage`, which took the records to start mid-run, or that search from a likelier start."""
    if stage.records.initial != "estimate":
        return stage
    best, least, loss = stage, math.nan, stage.loss
    probe, linear = replace(settings, max_iter=0), searched & stage.model.roles.linear
    for model, records in stage.model.other_starts(stage.records, data):
        least = deviance(best, data) if math.isnan(least) else least
        with suppress(Infeasible):
            trial = minimise(model, records, loss, searched, tolerance, probe)
            if trial.solution.expected > data.observed / 2:  # a gain or a level is far off
                model, records, *_ = minimise(model, records, loss, linear, 1.0)
                trial = minimise(model, records, loss, searched, tolerance, probe)
            if deviance(trial, data, trial.solution.expected) < least + _HOPEFUL:
                patient = replace(settings, max_iter=min(settings.max_iter, _PATIENCE))
                trial = minimise(model, trial.records, loss, searched, tolerance, patient)
                if deviance(trial, data) < least:
                    if not trial.solution.converged and settings.max_iter > _PATIENCE:
                        trial = minimise(
                            trial.model, trial.records, loss, searched, tolerance, settings
                        )
                    best, least = trial, deviance(trial, data)
    return best


def mid_run_if_likelier(model: Model, records: Records, data: Data, loss: Loss) -> Records:
    """`records`, unless they start at rest and a sharper `loss` than before tells otherwise."""
    if records.prior is not None or records.initial != "estimate":
        return records
    with suppress(Infeasible):
        both = records, Records.of(model, data, "estimate")
        stages = [evaluated(model, one, loss) for one in both]
        return min(stages, key=lambda stage: deviance(stage, data)).records
    return records


def deviance(stage: Stage, data: Data, less: float = 0.0) -> float:
    """−2 log likelihood of `data` without its constant, with the start states integrated out.

    `less` is a decrease of the criterion, in noise variances, to count as made.
    """
    count, at, loss = stage.records.data.observed, stage.solution.at, stage.loss
    if loss.criterion is Criterion.OL_WQPEM:
        each = (at.criterion - less) / count - 1
    else:
        each = math.log(max(at.criterion * max(1 - less / count, 1e-9) / count, 1e-300))
    total = data.observed * (1 + each) + at.occam
    if data.observed > count:
        if loss.weight is not None or loss.prefilter is not None:
            errors = typical_residuals(stage.model, stage.records, Loss(Criterion.OE_QPEM))
            each = fmean(math.log(autoregression(e.copy(), 4)[1] + 1e-300) for e in errors.T)
        total += (data.observed - count) * max(unexplained(data) - each, 0.0)
    return total


def unexplained(data: Data) -> float:
    """The log variance of an output that a model cannot tell, given the mean or the one before it.

    Charging that for the outputs which unknown inputs reach lets models of any delay compare.
    """
    y = max(data, key=len).y[:65536]
    with np.errstate(all="ignore"):
        spreads = [
            np.ma.masked_invalid(x).var(axis=0).filled(np.inf) for x in (y, np.diff(y, axis=0))
        ]
        return float(np.mean(np.log(np.minimum(*spreads).clip(1e-300, 1e300))))

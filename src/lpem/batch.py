"""`fit_many`: independent fits of one model to many records."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from lpem import checks
from lpem.checks import refuse_unknown
from lpem.data.progress import Progress
from lpem.data.workers import Workers
from lpem.fitting import fit, fitted
from lpem.models.base import Model
from lpem.report.result import ConvergenceWarning, Result

_TASKS = 4096  # the most that an executor gets


class _Leash(Progress):
    """Draws nothing, and ends a fit on another thread once its caller has left."""

    left = False

    def update(self, text: str, share: float | None = None) -> None:
        if self.left:
            raise KeyboardInterrupt

    def __exit__(self, *error: object) -> None:
        self.left = True


def fit_many(
    model: Model,
    us: Any,
    ys: Any,
    *,
    workers: int = 1,
    executor: Any = None,
    progress: bool | None = None,
    **options: Any,
) -> list[Result]:
    """Fit `model` to each record on its own. The results do not depend on the workers.

    A record that fails gives a result with `converged` false, NaN estimates and the exception as
    `error`; one `ConvergenceWarning` names such records. If all fail, the first error is raised.

    Parameters
    ----------
    us, ys : sequences
        Each pair is what `fit` takes. `us` may also be None, or one (N,) array for all records.
    workers : int
        Threads. They suit long records, whose time goes into kernels that release the GIL.
    executor : concurrent.futures.Executor or distributed.Client, optional
        Runs the fits instead. Short records need its processes to use several cores.
    **options
        Those of `fit`.

    Examples
    --------
    >>> from lpem import TF, Noise, Param, Polynomial, Wiener
    >>> model = Wiener(TF([Param("b", 1.0)]), Polynomial([0, 1]), w=None, v=Noise(0.01), offset=0)
    >>> u = np.sin(np.arange(500))
    >>> ys = [model.with_params(b=b).simulate(u, rng=b) for b in (2, 3)]
    >>> [round(result.params["b"], 1) for result in fit_many(model, u, ys)]
    [2.0, 3.0]
    """
    refuse_unknown(options, fit)
    checks.check_model(model)
    records = _records(us, ys, options)
    # A task costs an executor about as much as a short fit, so each takes a run of records.
    size = max(math.ceil(len(records) / _TASKS), min(len(records) // 64, 32), 1)
    size = 1 if executor is None else size
    batches = [records[i : i + size] for i in range(0, len(records), size)]
    results: list[Result] = []
    with Workers(workers, executor) as pool, Progress(progress) as bar, _Leash() as leash:
        tasks = (partial(_fit_each, model, one, leash) for one in batches)
        for outcomes, batch in zip(pool.each(tasks), batches, strict=True):
            lost = [outcomes] * len(batch) if isinstance(outcomes, Exception) else outcomes
            for outcome in lost:
                results.append(_received(outcome, model, options.get("method", "auto")))
            bar.update(f"{len(results)} of {len(records)} fits", len(results) / len(records))
    if results and all(result.error for result in results):
        raise results[0].error  # type: ignore[misc]
    if bad := [i for i, result in enumerate(results) if not result.converged]:
        listed = ", ".join(map(str, bad[:10])) + ", ..." * (len(bad) > 10)
        warnings.warn(
            f"{len(bad)} of {len(results)} fits did not converge (records {listed}); "
            f"the first: {results[bad[0]].message}",
            ConvergenceWarning,
            2,
        )
    return results


def _records(us: Any, ys: Any, options: dict[str, Any]) -> list[tuple[Any, Any, dict[str, Any]]]:
    """u, y and the options of each fit."""
    for name, values in ("ys", ys), ("us", () if us is None else us):
        if not np.iterable(values) or isinstance(values, str | dict) or hasattr(values, "columns"):
            raise TypeError(f"{name} must be a list of records, not a {type(values).__name__}")
    ys = list(ys)
    if ys and np.isscalar(ys[0]):
        raise ValueError("ys is one record; give a list of records, or use fit")
    us = [us] * len(ys) if us is None or getattr(us, "ndim", 0) == 1 else list(us)
    if len(us) != len(ys):
        raise ValueError(f"us has {len(us)} records but ys has {len(ys)}")
    each = [options] * len(ys)
    if isinstance(rng := options.get("rng"), np.random.Generator):
        each = [{**options, "rng": own} for own in rng.spawn(len(ys))]
    return list(zip(us, ys, each, strict=True))


def _fit_each(
    model: Model, records: Sequence[tuple[Any, Any, dict[str, Any]]], leash: _Leash
) -> list[Result | Exception]:
    outcomes: list[Result | Exception] = []
    for u, y, options in records:
        try:
            outcomes.append(fitted(model, u, y, Workers(), leash, **options))
        except Exception as error:
            outcomes.append(error)
    return outcomes


def _received(outcome: Result | Exception, model: Model, method: str) -> Result:
    if isinstance(outcome, Exception):
        message = f"failed with {type(outcome).__name__}: {outcome}"
        params = dict.fromkeys(model.parameters.names, math.nan)
        return Result(None, params, method, False, message, 0, math.nan, 0, error=outcome)
    return outcome

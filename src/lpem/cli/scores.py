"""A model's error on measured outputs, for each experiment and for all together."""

from __future__ import annotations

from argparse import Namespace
from typing import Any, NamedTuple

import numpy as np

from lpem.data.signals import as_data
from lpem.io.reading import Measurement
from lpem.report.comparison import Comparison, scored
from lpem.report.result import Result
from lpem.tables import Table


class Scores(NamedTuple):
    """A comparison, as a table for people and as an object for JSON."""

    comparison: Comparison
    text: str
    report: dict[str, Any]


def score(result: Result, measured: Measurement, options: Namespace) -> Scores:
    """Compare `result` with `measured` as the options ask."""
    whole = result.compare(
        *measured,
        steps=options.steps,
        process_noise=not options.noise_free,
        estimate_on=options.estimate_on,
        skip=options.skip,
        initial=options.initial,
    )
    parts = []
    if isinstance(whole.y, list):
        for y, y_hat in zip(whole.y, whole.y_hat, strict=True):
            parts.append(scored(as_data(None, y), [y_hat.reshape(len(y), -1)], "", whole.skip))
    labelled = [(f", experiment {i}", part) for i, part in enumerate(parts)]
    labelled.append((", all" if parts else "", whole))
    rows = [
        [name + label, f"{np.ravel(part.rmse)[c]:.6g}", f"{np.ravel(part.fit_percent)[c]:.2f}"]
        for c, name in enumerate(measured.y_names)
        for label, part in labelled
    ]
    text = Table([f"Error of the {whole.kind}"], ["output", "RMSE", "fit %"], rows).text()
    *each, pooled = ({"rmse": p.rmse, "fit_percent": p.fit_percent} for p in (*parts, whole))
    return Scores(whole, text, {"kind": whole.kind, **pooled, "experiments": each or [pooled]})

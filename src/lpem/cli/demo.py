"""`lpem demo`."""

from __future__ import annotations

from argparse import Namespace
from time import perf_counter
from typing import Any

import numpy as np

from lpem import TF, Noise, Sigmoid, WienerHammerstein
from lpem.cli.console import NOT_CONVERGED, note
from lpem.data.signals import as_data, check_count, generator
from lpem.fitting import fit
from lpem.models.records import Records
from lpem.tables import Table

# G1 is a resonance, f a saturation, and G2 a low-pass filter with a notch.
_SYSTEM = {
    **{"G1.b0": 0.2, "G1.b1": 0.15, "G1.b2": 0.05, "G1.a1": -1.2, "G1.a2": 0.6},
    **{"w.var": 0.16, "w.d1": -0.7, "f.L": 2.0, "f.k": 3.0, "f.x0": 0.2},
    **{"G2.b0": 0.3, "G2.b1": 0.2, "G2.b2": 0.25, "G2.a1": -0.5, "G2.a2": 0.25},
    **{"v.var": 0.0025, "offset": 0.5},
}


def run(options: Namespace) -> int:
    samples = check_count(options.samples, "--samples", 1000, 10**7)
    seed = check_count(options.seed, "--seed")
    u, u_new = generator(seed, "demo").standard_normal((2, samples))
    model = _structure(w=Noise.free(nd=1))
    truth = model.with_params(_SYSTEM)
    y = truth.simulate(u, rng=seed)
    note(f"Simulated {samples} samples of y = G2 f(G1 u + w) + v + offset. Fitting.")

    start = perf_counter()
    result = fit(model, u, y)
    summary = result.summary()
    print(f"{summary}\n\nFitted from no start values in {perf_counter() - start:.2g} s.\n")
    naive = fit(_structure(w=None), u, y)

    # The truth is moved to the same pins, which changes none of its outputs.
    true = truth.reported(Records.known(as_data(u, y), "zero")).model.params
    rows = [
        [name, f"{true[name]:.4f}", *_beside(result, name, true), *_beside(naive, name, true)]
        for name in result.params
    ]
    y_new = truth.simulate(u_new, noise=False)
    ours, theirs = (r.compare(u_new, y_new, process_noise=False).rmse for r in (result, naive))
    notes = [
        "'off by' is the distance from the truth in standard errors.",
        f"Ignoring the process noise flattens f: its slope is {_slope_error(naive, true):+.0%} "
        f"off, against {_slope_error(result, true):+.1%}.",
        f"Noise-free RMSE for a new input: {theirs:.2g} ignoring w, {ours:.2g} with it.",
    ]
    header = ["parameter", "truth", "estimate", "off by", "ignoring w", "off by"]
    print(Table(["Beside the truth, under the same pins"], header, rows, notes).text())
    return 0 if result.converged else NOT_CONVERGED


def _structure(w: Noise | None) -> WienerHammerstein:
    return WienerHammerstein(TF.free(3, 2), Sigmoid(), TF.free(3, 2), w=w)


def _beside(result: Any, name: str, true: dict[str, Any]) -> list[str]:
    if name not in result.params:
        return ["", ""]
    value, stderr = result.params[name], result.stderr[name]
    distance = f"{(value - true[name]) / stderr:+.1f}" if 0 < stderr < np.inf else ""
    return [f"{value:.4f}", distance]


def _slope_error(result: Any, true: dict[str, Any]) -> float:
    """The relative error of f's steepest slope, L k / 4."""
    return result.params["f.L"] * result.params["f.k"] / (true["f.L"] * true["f.k"]) - 1

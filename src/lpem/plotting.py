"""The panels of a result's figure. Each takes a result and a Matplotlib `ax`."""

from lpem.report.plotting import (
    autocorrelation,
    fit,
    input_correlation,
    magnitude,
    nonlinearity,
    phase,
    poles,
    variance,
)

__all__ = [
    "autocorrelation",
    "fit",
    "input_correlation",
    "magnitude",
    "nonlinearity",
    "phase",
    "poles",
    "variance",
]

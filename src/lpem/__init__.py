"""Linear prediction-error methods for stochastic nonlinear dynamic models."""

from importlib import import_module
from importlib.util import find_spec

__version__ = "0.3.0"

# Each name is imported on first use. __init__.pyi lists the same names for type checkers.
_EXPORTS = {
    "batch": ["fit_many"],
    "blocks.noise": ["Noise"],
    "blocks.nonlinear": ["DeadZone", "Function", "Polynomial", "Saturation", "Sigmoid", "Spline"],
    "blocks.param": ["Param"],
    "blocks.tf": ["TF"],
    "equivalents": ["bla"],
    "models.curve.model": ["check_jacobian"],
    "models.linear.nonparametric": ["frequency_response"],
    "fitting": ["fit"],
    "io.reading": ["read"],
    "models.likelihood.hidden": ["Degenerate"],
    "models.linear.model": ["armax", "arx", "bj", "oe"],
    "models.general.moments": ["Moments"],
    "models.general.simulator": ["Simulator"],
    "models.general.state_space": ["StateSpace"],
    "models.chain.structures": ["Hammerstein", "HammersteinWiener", "Wiener", "WienerHammerstein"],
    "problem": ["Problem"],
    "regression.fitting": ["nls"],
    "report.result": ["ConvergenceWarning", "Result", "load"],
    "selection": ["select"],
    "streaming": ["Predictor", "get_include", "stream_kernel"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = sorted([*_MODULE_OF, "datasets", "linalg", "plotting"])


def __getattr__(name: str) -> object:
    if name in _MODULE_OF:
        globals()[name] = getattr(import_module(f"lpem.{_MODULE_OF[name]}"), name)
        return globals()[name]
    if name.isidentifier() and not name.startswith("_") and find_spec(f"lpem.{name}"):
        return import_module(f"lpem.{name}")
    raise AttributeError(f"module 'lpem' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

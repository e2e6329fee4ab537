"""Linear prediction-error methods for stochastic nonlinear dynamic models."""

from lpem import datasets, linalg
from lpem.blocks.noise import Noise
from lpem.blocks.nonlinear import DeadZone, Function, Polynomial, Saturation, Sigmoid, Spline
from lpem.blocks.param import Param
from lpem.blocks.tf import TF
from lpem.estimators.nonparametric import frequency_response
from lpem.io.reading import read
from lpem.models.hidden import Degenerate
from lpem.models.moments import Moments
from lpem.models.simulator import Simulator
from lpem.models.state_space import StateSpace
from lpem.models.structures import Hammerstein, HammersteinWiener, Wiener, WienerHammerstein

__version__ = "0.1.0"

__all__ = [
    "TF",
    "DeadZone",
    "Degenerate",
    "Function",
    "Hammerstein",
    "HammersteinWiener",
    "Moments",
    "Noise",
    "Param",
    "Polynomial",
    "Saturation",
    "Sigmoid",
    "Simulator",
    "Spline",
    "StateSpace",
    "Wiener",
    "WienerHammerstein",
    "datasets",
    "frequency_response",
    "linalg",
    "read",
]

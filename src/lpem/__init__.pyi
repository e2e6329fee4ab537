from lpem import datasets, linalg, plotting
from lpem.batch import fit_many
from lpem.blocks.noise import Noise
from lpem.blocks.nonlinear import DeadZone, Function, Polynomial, Saturation, Sigmoid, Spline
from lpem.blocks.param import Param
from lpem.blocks.tf import TF
from lpem.equivalents import bla
from lpem.fitting import fit
from lpem.io.reading import read
from lpem.models.chain.structures import Hammerstein, HammersteinWiener, Wiener, WienerHammerstein
from lpem.models.curve.model import check_jacobian
from lpem.models.general.moments import Moments
from lpem.models.general.simulator import Simulator
from lpem.models.general.state_space import StateSpace
from lpem.models.likelihood.hidden import Degenerate
from lpem.models.linear.model import armax, arx, bj, oe
from lpem.models.linear.nonparametric import frequency_response
from lpem.problem import Problem
from lpem.regression.fitting import nls
from lpem.report.result import ConvergenceWarning, Result, load
from lpem.selection import select
from lpem.streaming import Predictor, get_include, stream_kernel

__version__: str

__all__ = [
    "TF",
    "ConvergenceWarning",
    "DeadZone",
    "Degenerate",
    "Function",
    "Hammerstein",
    "HammersteinWiener",
    "Moments",
    "Noise",
    "Param",
    "Polynomial",
    "Predictor",
    "Problem",
    "Result",
    "Saturation",
    "Sigmoid",
    "Simulator",
    "Spline",
    "StateSpace",
    "Wiener",
    "WienerHammerstein",
    "armax",
    "arx",
    "bj",
    "bla",
    "check_jacobian",
    "datasets",
    "fit",
    "fit_many",
    "frequency_response",
    "get_include",
    "linalg",
    "load",
    "nls",
    "oe",
    "plotting",
    "read",
    "select",
    "stream_kernel",
]

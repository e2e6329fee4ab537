"""OE-QPEM on the process-noise benchmark in NumPy and SciPy. Its time is the unit B."""

import numpy as np

from baselines.mean import MeanFit, Tabulated, sigmoid

#: A good start, with the poles on the right sides. It is fixed so that B stays the same job.
START = {
    "b1": [0.0440678, -0.210222, -0.0841357, 0.0506914],
    "a1": [-1.67905, 1.23267, -0.49553],
    "sigma": np.sqrt(0.284674),
    "c": [1.83627, 1.31985, 0],
    "b2": [-0.00145611, 0.000747271, 0.00178569, -0.00176541],
    "a2": [-2.75388, 2.54214, -0.786098],
}


def numpy_fit(record, curve=None):
    """Gain can move between the blocks, so the sigmoid stays at its start values."""
    held = [("c", i) for i in range(3)]
    return MeanFit(START, *record, curve or Tabulated(sigmoid), held=held, periodic=True).fit()

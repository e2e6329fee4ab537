"""`bla`: linear models with the second-order properties of a nonlinear system."""

from __future__ import annotations

from typing import Any

from lpem.fitting import fit
from lpem.models.linear.model import bj, oe
from lpem.report.result import Result


def bla(
    u: Any, y: Any, nb: Any, nf: Any, nk: Any = 0, *, nc: Any = 0, nd: Any = 0, **options: Any
) -> Result:
    """The best linear approximation G = B/F of these orders, for inputs like `u`.

    It minimises ‖y − G u − offset‖² over stable, causal G: the output-error second-order
    equivalent. With `nc` or `nd` it minimises ‖H⁻¹(y − G u − offset)‖² over H = C/D too: the
    general-error second-order equivalent, which also has the spectrum of y.

    Parameters
    ----------
    nb, nf, nk, nc, nd : int or matrix
        The orders, as for `bj`.
    **options
        Passed to `fit`.

    Examples
    --------
    >>> import numpy as np
    >>> u = np.random.default_rng(0).normal(size=100_000)
    >>> bla(u, u**3, 1, 0).model.G.num.round()  # E[u⁴] / E[u²]
    array([3.])
    """
    if u is None:
        raise ValueError("u is None, but a linear approximation maps an input to y")
    model = bj(nb, nc, nd, nf, nk)
    if model.structure.v[0].white:
        model, options = oe(nb, nf, nk), {"method": "oe-qpem", **options}
    return fit(model, u, y, **options)

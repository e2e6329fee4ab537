"""From Gram matrices to (z, R), without squaring the condition number.

The model is asked for derivatives along T = U⁻¹, where U is the R of a nearby θ. J T is then nearly
orthonormal, so its Gram matrix loses no digits, and R = chol((J T)ᵀ J T) U: Cholesky-QR2 with the
first pass taken from the previous iteration.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtrs

from lpem.signals import Array

_FLOOR = 1e-7  # T stretches no direction by more than the inverse of this


class Factor(NamedTuple):
    """z and R, with RᵀR = JᵀJ and Rᵀz = Jᵀr."""

    z: Array
    R: Array
    #: The least share of a lane that the other lanes do not explain; 0 if rounding hides it.
    pivot: float


def factor(gradient: Array, gram: Array) -> Factor:
    """Factor a Gram matrix. Directions that it cannot resolve get rows of zeros."""
    if not len(gradient):
        return Factor(gradient, gram, 1.0)
    R, failed = dpotrf(gram)
    if not failed:
        pivot = min(map(_share, R.diagonal().tolist(), gram.diagonal().tolist()))
        if pivot > 1e-4:
            return Factor(dtrtrs(R, gradient, trans=1)[0], R, pivot)
    norms = np.sqrt(np.maximum(gram.diagonal(), 0.0))
    scale = norms + (norms == 0)
    values, axes = np.linalg.eigh(gram / scale / scale[:, None])
    told = values > 1e-14 * max(values[-1], 1.0)
    roots = np.sqrt(np.where(told, values, 1.0))
    z = told * ((gradient / scale) @ axes) / roots
    live = np.count_nonzero(norms)
    pivot = float((told * roots)[-live]) if live else 1.0
    return Factor(z, (told * roots)[:, None] * axes.T * norms, pivot)


def _share(pivot: float, square: float) -> float:
    return pivot / math.sqrt(square)


class Preconditioner(NamedTuple):
    """T and its inverse U."""

    T: Array
    U: Array

    @classmethod
    def inverting(cls, R: Array) -> Preconditioner:
        """T with orthonormal R T, as far as R has the rank. A column of zeros stays apart."""
        norms = np.linalg.norm(R, axis=0)
        live = np.flatnonzero(norms)
        T, U = np.eye(len(norms)), np.eye(len(norms))
        if len(live):
            _, values, axes = np.linalg.svd(R[:, live] / norms[live])
            values = np.maximum(values, _FLOOR)[:, None]
            T[np.ix_(live, live)] = (axes / values / norms[live]).T
            U[np.ix_(live, live)] = axes * values * norms[live]
        return cls(T, U)

    def resolves(self, R: Array) -> bool:
        """Whether T leaves R well conditioned, except where its own R had lost rank already."""
        live = R.any(axis=0)
        if not live.any():
            return True
        U = self.U[np.ix_(live, live)]
        lost = np.linalg.svd(U / np.linalg.norm(U, axis=0), compute_uv=False) < 10 * _FLOOR
        values = np.linalg.svd(R @ self.T[:, live], compute_uv=False)
        middle = np.median(values)
        astray = (values <= 1e-2 * middle) | (values > 1e2 * middle)
        return bool(np.count_nonzero(astray) <= np.count_nonzero(lost))

    def blurs(self, R: Array) -> bool:
        """Whether a column of R has shrunk so far that mixing it with others drowned it."""
        mixed = np.count_nonzero(self.U, axis=0) > 1
        return bool((mixed & ((R * R).sum(axis=0) < 1e-14 * (self.U**2).sum(axis=0))).any())

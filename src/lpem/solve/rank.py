"""What a Jacobian's factor can tell, and what it cannot."""

from __future__ import annotations

import numpy as np
from scipy.linalg.lapack import dgeqrf, dposv, dtrtri

from lpem.data.signals import Array

#: A singular value below this, with the columns of R scaled to unit length, counts as zero.
#: Derivatives by differences or from tables are no more accurate than that.
RANK_TOLERANCE = 3e-8


def column_scale(R: Array) -> Array:
    """The length of each column; 1 for an empty one."""
    length = np.sqrt(np.einsum("ij,ij->j", R, R))
    return length + (length == 0)


def invert(R: Array) -> tuple[Array, Array]:
    """(S, Z): S Sᵀ inverts RᵀR where it can be inverted, and the rows of Z span the rest.

    Z is exactly zero for the parameters that are told.
    """
    p, scale = R.shape[1], column_scale(R)
    square = np.vstack([R, np.zeros((p - len(R), p))]) / scale if len(R) < p else R / scale
    if p:
        square = np.triu(dgeqrf(square)[0][:p])
        root, singular = dtrtri(square)
        if not singular and np.vdot(root, root) < RANK_TOLERANCE**-2:
            return root / scale[:, None], square[:0]
    _, values, axes = np.linalg.svd(square)
    told = values > RANK_TOLERANCE
    root, blind = axes[told].T / values[told], axes[~told]
    # A parameter is involved if the null space, at the tolerance, would dominate its variance.
    share = np.linalg.norm(blind, axis=0)
    involved = (share > 10 * RANK_TOLERANCE * np.linalg.norm(root, axis=1)) | (share > 0.1)
    return root / scale[:, None], blind * involved / scale


def solve_normal(gram: Array, moment: Array) -> Array:
    """Solve normal equations with a ridge just above rounding, relative to each column."""
    ridged = gram.copy()
    ridged.reshape(-1)[:: len(gram) + 1] += 1e-11 * gram.diagonal() + 1e-300
    _, solution, indefinite = dposv(ridged, moment)
    return np.asarray(np.linalg.lstsq(ridged, moment, rcond=None)[0] if indefinite else solution)

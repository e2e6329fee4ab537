"""Σ = L Λ Lᵀ without pivoting: a blocked Cholesky factor C, then L = C D⁻¹ and Λ = D Dᵀ.

D is the block diagonal of C. BLAS sees a row-major lower triangle as a column-major upper one.
"""

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport fabs, isfinite
from scipy.linalg.cython_blas cimport dgemm, dsyrk, dtrsm
from scipy.linalg.cython_lapack cimport dpotrf

cdef enum:
    PANEL = 192
    TILE = 32
    STRIP = 32


cdef void _divide(double* diagonal, double* below, int width, int rows, int n) noexcept nogil:
    """below ← below diagonal⁻ᵀ, by halves, which leaves most of the work to dgemm."""
    cdef double one = 1, minus = -1
    cdef int left = width // 2, right = width - left
    if width <= STRIP:
        dtrsm("L", "U", "T", "N", &width, &rows, &one, diagonal, &n, below, &n)
        return
    cdef double* corner = diagonal + <Py_ssize_t>left * n
    _divide(diagonal, below, left, rows, n)
    dgemm("T", "N", &right, &rows, &left, &minus, corner, &n, below, &n, &one, below + left, &n)
    _divide(corner + left, below + left, right, rows, n)


cdef int _panel(double* a, int n, int first) noexcept nogil:
    """Finish the PANEL columns of C from `first` on. Returns -1 or the first bad row."""
    cdef int width = min(<int>PANEL, n - first), rows = n - first - width, info = 0, i
    cdef double one = 1, minus = -1
    cdef double* top = a + <Py_ssize_t>first * n
    cdef double* rest = top + <Py_ssize_t>width * n
    # C₁₁ C₁₁ᵀ = Σ₁₁ − C₁₀ C₁₀ᵀ
    dsyrk("U", "T", &width, &first, &minus, top, &n, &one, top + first, &n)
    dpotrf("U", &width, top + first, &n, &info)
    for i in range(info - 1 if info else width):
        if not isfinite(top[<Py_ssize_t>i * n + first + i]):  # dpotrf may let NaN pass
            return first + i
    if info:
        return first + info - 1
    if rows:
        # C₂₁ = (Σ₂₁ − C₂₀ C₁₀ᵀ) C₁₁⁻ᵀ
        dgemm("T", "N", &width, &rows, &first, &minus, top, &n, rest, &n, &one, rest + first, &n)
        _divide(top + first, rest + first, width, rows, n)
    return -1


cdef void _rescale(double* a, int n, int block, double* pivots) noexcept nogil:
    """Turn C into L and Λ."""
    cdef Py_ssize_t i, j, k, first
    cdef int rows
    cdef double one = 1, total
    cdef double* d
    if block == 1:
        for i in range(n):
            d = a + i * n
            for j in range(i):
                d[j] /= pivots[j]
            pivots[i], d[i] = d[i], 1
        for i in range(n):
            pivots[i] *= pivots[i]
        return
    first = 0
    while first < n:
        d, rows = a + first * n + first, n - first - block
        if rows:
            dtrsm("L", "U", "N", "N", &block, &rows, &one, d, &n, d + <Py_ssize_t>block * n, &n)
        for i in range(block):
            for j in range(i + 1):
                total = 0
                for k in range(j + 1):
                    total += d[i * n + k] * d[j * n + k]
                pivots[(first + i) * block + j] = pivots[(first + j) * block + i] = total
        for i in range(block):
            for j in range(i + 1):
                d[i * n + j] = i == j
        first += block


cdef int ldl(double* a, int n, int block, double* pivots) noexcept nogil:
    cdef int panel, bad
    for panel in range((n + PANEL - 1) // PANEL):
        bad = _panel(a, n, panel * PANEL)
        if bad >= 0:
            return bad // block
    _rescale(a, n, block, pivots)
    return -1


def factor(double[:, ::1] a, double[:, :, ::1] pivots):
    """`ldl`, with a look for Ctrl-C after each panel."""
    cdef int n = a.shape[0], block = pivots.shape[1], first, bad
    for first in range(0, n, PANEL):
        with nogil:
            bad = _panel(&a[0, 0], n, first)
        if bad >= 0:
            return bad // block
        PyErr_CheckSignals()
    with nogil:
        _rescale(&a[0, 0], n, block, &pivots[0, 0, 0])
    return -1


def copy_lower(const double[:, :] sigma, double[:, ::1] out, const double[::1] slack):
    """Copy the lower triangle. Returns None, or an (i, j) that is not finite or not mirrored.

    Entries may differ from their mirror images by slack[i] slack[j].
    """
    cdef Py_ssize_t n = sigma.shape[0], top, left, i, j
    for top in range((n + TILE - 1) // TILE):
        for left in range(top + 1):
            for i in range(top * TILE, min((top + 1) * TILE, n)):
                for j in range(left * TILE, min((left + 1) * TILE, i + 1)):
                    out[i, j] = sigma[i, j]
                    if not fabs(sigma[i, j] - sigma[j, i]) <= slack[i] * slack[j]:
                        return i, j
        PyErr_CheckSignals()

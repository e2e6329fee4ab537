"""Particle and quadrature filters: the likelihood, its scores, and draws of the hidden signal."""

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY, exp, fabs, log, sqrt
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from lpem._core.general.callback cimport Callback

import numpy as np

ctypedef Py_ssize_t index


cdef inline int interruptible(index t, index period) except -1 nogil:
    if t % period == period - 1:
        with gil:
            PyErr_CheckSignals()
    return 0


cdef union Bits:
    double real
    uint64_t integer


cdef inline double fast_exp(double x) noexcept nogil:
    """exp(x) to 1e-8 for x from −700 to 0, in a form that compilers vectorise."""
    # x = k log 2 + r. Adding 1.5 · 2⁵² rounds to k and leaves it in the low bits.
    cdef Bits k, power
    k.real = x * 1.4426950408889634 + 6755399441055744.0
    cdef double r = x - (k.real - 6755399441055744.0) * 0.6931471805599453, r2 = r * r
    power.integer = (k.integer + 1023) << 52
    return power.real * (
        (1 + r) + r2 * (1 / 2.0 + r * (1 / 6.0))
        + r2 * r2 * ((1 / 24.0 + r * (1 / 120.0)) + r2 * (1 / 720.0 + r * (1 / 5040.0)))
    )


include "../splitmix.pxi"
include "random.pxi"
include "bank.pxi"
include "ahead.pxi"
include "marginal.pxi"
include "conditional.pxi"

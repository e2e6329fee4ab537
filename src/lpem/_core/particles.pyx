"""Particle and quadrature filters: the likelihood, its scores, and draws of the hidden signal."""

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY, exp, fabs, log, sqrt
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

import numpy as np

ctypedef Py_ssize_t index


cdef inline int interruptible(index t, index period) except -1 nogil:
    if t % period == period - 1:
        with gil:
            PyErr_CheckSignals()
    return 0


include "particles_bank.pxi"
include "particles_marginal.pxi"
include "particles_conditional.pxi"

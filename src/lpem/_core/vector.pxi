# Vectors, dual numbers and scratch memory.
#
# A *jet* is a row of doubles: a value, then its derivative in each lane. In the kernels jets are
# padded to whole vectors, unless there are no lanes. A *dual* is one vector that holds the value
# and WIDTH − 1 of the lanes, so that code on a fused `number` gives values or derivatives.

cimport cython
from libc.math cimport INFINITY, M_SQRT1_2, fabs, log, sqrt
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memmove, memset

import numpy as np

cdef extern from *:
    """
    #ifdef __AVX512F__
    #define LPEM_WIDTH 8
    #define lpem_strided(p, s) ((lpem_vec){ \
        (p)[0], (p)[s], (p)[2 * (s)], (p)[3 * (s)], \
        (p)[4 * (s)], (p)[5 * (s)], (p)[6 * (s)], (p)[7 * (s)]})
    #include <immintrin.h>
    #define lpem_added(v) _mm512_reduce_add_pd(v)
    #else
    #define LPEM_WIDTH 4
    #define lpem_strided(p, s) ((lpem_vec){(p)[0], (p)[s], (p)[2 * (s)], (p)[3 * (s)]})
    #define lpem_added(v) (((v)[0] + (v)[2]) + ((v)[1] + (v)[3]))
    #endif
    typedef double lpem_vec __attribute__((vector_size(8 * LPEM_WIDTH), aligned(8)));
    #define lpem_first(v) ((v)[0])
    #define LPEM_ONE ((lpem_vec){1})
    #define LPEM_ZERO ((lpem_vec){0})
    """
    # Cython has no vector type. It is told of a wider float, and C does the arithmetic.
    ctypedef long double vec "lpem_vec"
    enum: WIDTH "LPEM_WIDTH"
    const vec ONE "LPEM_ONE"
    const vec ZERO "LPEM_ZERO"
    double first "lpem_first"(vec) noexcept nogil
    double added "lpem_added"(vec) noexcept nogil
    vec strided "lpem_strided"(const double*, Py_ssize_t) noexcept nogil

ctypedef fused number:
    double
    vec


cdef inline vec lanes_of(vec a) noexcept nogil:
    """`a` with its value set to zero."""
    return a * (1.0 - ONE)


cdef inline double value(number a) noexcept nogil:
    if number is double:
        return a
    else:
        return first(a)


cdef inline number mul(number a, number b) noexcept nogil:
    if number is double:
        return a * b
    else:
        return first(b) * lanes_of(a) + first(a) * b


cdef inline number reciprocal(number a) noexcept nogil:
    cdef double inverse = 1.0 / value(a)
    if number is double:
        return inverse
    else:
        return inverse * ONE - (inverse * inverse) * lanes_of(a)


cdef inline number root(number a) noexcept nogil:
    cdef double result = sqrt(value(a))
    if number is double:
        return result
    else:
        return result * ONE + (0.5 / result) * lanes_of(a)


cdef inline bint nonzero(number* a) noexcept nogil:
    cdef size_t i
    for i in range(sizeof(number) // sizeof(double)):
        if (<double*>a)[i] != 0:
            return True
    return False


cdef struct Group:
    # The lanes that one dual carries: it lies over a jet from entry `shift`.
    int shift
    vec read   # 1 in the lanes that exist
    vec write  # the same, and 1 at the value in the first group


cdef inline void select_group(Group* group, int index, int lanes) noexcept nogil:
    cdef int i
    group.shift = index * (WIDTH - 1)
    for i in range(WIDTH):
        (<double*>&group.read)[i] = i > 0 and group.shift + i <= lanes
    group.write = group.read
    (<double*>&group.write)[0] = index == 0


cdef inline number gather(const double* jet, Group* group, number one) noexcept nogil:
    """The number in a jet. Reads up to a vector past its end, which `Arena` allows for."""
    if number is double:
        return jet[0]
    else:
        return jet[0] * ONE + (<vec*>(jet + group.shift))[0] * group.read


cdef inline void scatter(double* jet, Group* group, number a) noexcept nogil:
    """Store a number in a jet, which must start as zeros if it has lanes."""
    if number is double:
        jet[0] = a
    else:
        (<vec*>(jet + group.shift))[0] += a * group.write


cdef inline int padded(int count) noexcept nogil:
    return (count + WIDTH - 1) // WIDTH * WIDTH


cdef inline int jet_stride(int lanes) noexcept nogil:
    return padded(1 + lanes) if lanes else 1


cdef inline void flush(double* state, Py_ssize_t count) noexcept nogil:
    """Zero what has died out, before it turns into slow subnormal numbers."""
    cdef Py_ssize_t i
    for i in range(count):
        state[i] = 0.0 if fabs(state[i]) < 1e-140 else state[i]


cdef class Arena:
    """Zeroed, cache-aligned memory that lives as long as this object."""

    cdef void* blocks  # a linked list: each block starts with the one before, and its own size
    cdef char* spare
    cdef size_t left

    cdef double* take(self, size_t doubles) except NULL:
        cdef size_t size = (doubles * sizeof(double) + 127) // 64 * 64
        cdef void** block
        if size > self.left:
            self.left = max(size, 8192)
            block = <void**>calloc(self.left + 128, 1)
            if block == NULL:
                self.left = 0
                raise MemoryError(f"the model needs a work array of {size / 1e9:.3g} GB")
            block[0], block[1], self.blocks = self.blocks, <void*>(self.left + 128), block
            self.spare = <char*>((<size_t>block + 79) // 64 * 64)
        self.left -= size
        self.spare += size
        return <double*>(self.spare - size)

    cdef int* take_ints(self, size_t count) except NULL:
        return <int*>self.take(count // 2 + 1)

    cdef double* take_jets(self, const double[:, ::1] jets, int stride) except NULL:
        """A copy of `jets`, padded with zeros."""
        cdef double* copy = self.take(jets.shape[0] * stride)
        cdef Py_ssize_t i
        for i in range(jets.shape[0]):
            memcpy(copy + i * stride, &jets[i, 0], min(stride, jets.shape[1]) * sizeof(double))
        return copy

    cdef size_t mirror(self, char* copy, bint restore) noexcept nogil:
        """Save everything to `copy`, or restore it from there. Returns the bytes that takes."""
        cdef void** block = <void**>self.blocks
        cdef size_t total = 0
        while block != NULL:
            if copy != NULL and restore:
                memcpy(block, copy + total, <size_t>block[1])
            elif copy != NULL:
                memcpy(copy + total, block, <size_t>block[1])
            total, block = total + <size_t>block[1], <void**>block[0]
        return total

    def __dealloc__(self):
        cdef void* block
        while self.blocks != NULL:
            block, self.blocks = self.blocks, (<void**>self.blocks)[0]
            free(block)


cdef object export(const double* jets, Py_ssize_t rows, int stride, int lanes):
    """Padded jets as a NumPy array (rows, 1 + lanes)."""
    result = np.empty((rows, 1 + lanes))
    cdef double[:, ::1] view = result
    if rows:
        unpad(jets, rows, stride, lanes, &view[0, 0])
    return result


cdef inline void unpad(
    const double* jets, Py_ssize_t rows, int stride, int lanes, double* out
) noexcept nogil:
    cdef Py_ssize_t i, j
    if stride == 1 + lanes:
        memcpy(out, jets, rows * stride * sizeof(double))
        return
    for i in range(rows):
        for j in range(1 + lanes):
            out[i * (1 + lanes) + j] = jets[i * stride + j]

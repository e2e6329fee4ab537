cdef class Linearisation:
    cdef public double value, criterion, occam
    cdef public bint blurred
    cdef public object x, z, R, states, slopes
    # What a search makes of it: see `Search.survey`.
    cdef object factor, scale, held, plain, corrected
    cdef double linear_gain, gain

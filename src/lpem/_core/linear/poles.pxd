cpdef double decay_rate(const double[:] a, double centre=*) except? -1
cpdef long long settling_time(const double[:] a, double centre=*) except -2

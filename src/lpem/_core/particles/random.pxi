# Draws from one 64-bit state, which the caller's generator seeds. They are inline because a call
# to NumPy's for each would take a third of a conditional pass.

cdef inline uint64_t bits(uint64_t* state) noexcept nogil:
    state[0] += 1
    return splitmix(state[0])


cdef inline double uniform(uint64_t* state) noexcept nogil:
    return <int64_t>(bits(state) >> 11) * 1.1102230246251565e-16  # 2⁻⁵³


# The ziggurat: 256 layers of equal area under exp(−x²/2). Layer i spans x up to edges[i] and
# heights[i] to heights[i + 1]. The lowest stands for a rectangle and the tail beyond it.
cdef double edges[257]
cdef double heights[257]


cdef void stack_layers() noexcept:
    cdef double area = 4.92867323399e-3
    cdef int i
    edges[1] = 3.6541528853610088
    heights[1] = exp(-edges[1] * edges[1] / 2)
    edges[0], edges[256], heights[256] = area / heights[1], 0, 1
    for i in range(2, 256):
        heights[i] = heights[i - 1] + area / edges[i - 1]
        edges[i] = sqrt(-2 * log(heights[i]))


stack_layers()


cdef inline double normal(uint64_t* state) noexcept nogil:
    cdef uint64_t z
    cdef int layer
    cdef double x, beyond
    while True:
        z = bits(state)
        layer = z & 255
        x = (<int64_t>z >> 11) * 2.220446049250313e-16 * edges[layer]  # 2⁻⁵²
        if fabs(x) < edges[layer + 1]:
            return x
        if layer == 0:
            while True:
                beyond = -log(1 - uniform(state)) / edges[1]
                if beyond * beyond < -2 * log(1 - uniform(state)):
                    return edges[1] + beyond if x > 0 else -edges[1] - beyond
        beyond = uniform(state) * (heights[layer + 1] - heights[layer])
        if heights[layer] + beyond < exp(-x * x / 2):
            return x

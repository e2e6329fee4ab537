cdef inline uint64_t splitmix(uint64_t count) noexcept nogil:
    """SplitMix64: the bits that follow `count` steps, which need none of those before."""
    cdef uint64_t z = count * 0x9E3779B97F4A7C15ULL
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL
    return z ^ (z >> 31)

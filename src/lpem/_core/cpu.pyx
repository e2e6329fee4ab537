"""Which vector instructions this processor has."""

cdef extern from *:
    """
    #if defined(__x86_64__) && defined(__GNUC__)
    #define LPEM_AVX2 (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    #define LPEM_AVX512 (LPEM_AVX2 && __builtin_cpu_supports("avx512f") \
        && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq"))
    #else
    #define LPEM_AVX2 0
    #define LPEM_AVX512 0
    #endif
    """
    bint LPEM_AVX2
    bint LPEM_AVX512


def instruction_sets():
    """The builds of the kernels that can run here, fastest first."""
    return ["avx512"] * bool(LPEM_AVX512) + ["avx2"] * bool(LPEM_AVX2) + ["baseline"]

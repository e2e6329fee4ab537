# Keeps a Gauss-Newton step on this side of bounds and of the edge of stability. A step that is only
# cut there leaves the other entries where they would have suited the whole step.

import scipy  # its optimize loads on first use


cdef object within_walls(factor, normals, room):
    """`factor` with the curvature added that makes its step δ the best with normals @ δ ≤ `room`.

    The gradient stays as it is. Returns `factor` itself if no wall is in the way.
    """
    cdef int k, n = normals.shape[1], width = n + 1, one = 1
    cdef const double[:, ::1] T = factor
    step = np.empty(n)
    back_substitute(T, step, n)
    reach = normals.dot(step)
    if not np.count_nonzero(reach > 1.001 * room):
        return factor
    # For y = t + Tδ this is min ‖y‖ with A y ≤ room − reach, whose dual is a nonnegative regression
    # (Lawson and Hanson, chapter 23). A row √(multiplier / room) · normal then holds each wall.
    A = normals.copy()
    cdef double[:, ::1] rows = A
    for k in range(len(A)):
        dtrsv("L", "N", "N", &n, <double*>&T[0, 0], &width, &rows[k, 0], &one)
    lengths, size = np.sqrt(np.square(A).sum(axis=1)) + 1e-300, sqrt(squared(T[:, n]))
    room = np.maximum(room, 1e-12 * size * lengths)
    beyond = np.maximum((reach - room) / size, -2 * lengths) / lengths
    u = scipy.optimize.nnls(np.vstack([-A.T / lengths, beyond]), np.eye(1, width, n)[0])[0]
    weights = np.sqrt(u * size / lengths / room / (1 - beyond.dot(u)))
    stacked = np.concatenate([factor[:, :n], weights[:, None] * normals])
    return ridged_factor(np.append(factor[:, n], 0 * u), stacked, step, 0, None)

# The part of a Kalman filter that holds the values of z while they wait in the window.
#
# Such a value is a state that does not move and feeds no other, so its covariances with the others
# need one product with M, and those among the waiting none. They lie in a ring: after each step,
# the newest value trades places with the oldest, which the system reads next.

cdef struct Window:
    int count       # band − 1 for each channel
    int width       # vectors in a row of `count` numbers
    vec* cross      # [rows][width]: the covariance with [y; x']
    vec* spare
    vec* among      # [count][width], up to the diagonal
    double* gains   # [channel of y][count]


cdef int make_window(Window* w, System* s, Arena arena, int size) except -1:
    """`size` is the number of doubles in a number."""
    w.count = s.nx * max(s.band - 1, 0)
    w.width = (w.count + 3) // 4 * 4 if size > 1 else (w.count + 2 * WIDTH - 1) // (2 * WIDTH) * 2
    w.cross = <vec*>arena.take(s.rows * w.width * WIDTH)
    w.spare = <vec*>arena.take(s.rows * w.width * WIDTH)
    w.among = <vec*>arena.take(w.count * w.width * WIDTH)
    w.gains = arena.take(s.ny * w.count * size)
    return 0


cdef inline int oldest(System* s, int channel) noexcept nogil:
    """The waiting value that trades places in this step."""
    return channel * (s.band - 1) + s.head


cdef inline vec scaled(number a, vec x) noexcept nogil:
    if number is double:
        return a * x
    else:
        return first(a) * x + first(x) * lanes_of(a)


cdef inline void move_window(Window* w, System* s, number one) noexcept nogil:
    """cross = M·cross, and the covariances of the newest z with the waiting ones."""
    cdef Py_ssize_t i, j, k, e, width = w.width, ring = s.band - 1
    cdef Py_ssize_t block = 2 if sizeof(number) == sizeof(double) else 4
    cdef const int* starts = s.starts
    cdef const int* used = s.used
    cdef vec* old = w.cross + s.ny * width
    cdef vec* new = w.spare
    cdef vec total[4]
    cdef number* M
    cdef number* waiting
    cdef number* entries
    for i in range(s.rows):
        M = <number*>s.M + i * s.ld
        for j in range(width // block):
            for k in range(block):
                total[k] = ZERO
            for e in range(starts[i], starts[i + 1]):
                for k in range(block):
                    total[k] += scaled(M[used[e]], old[used[e] * width + block * j + k])
            for k in range(block):
                new[i * width + block * j + k] = total[k]
    w.cross, w.spare = new, w.cross
    for i in range(s.nx):
        for j in range(s.nx):
            waiting = <number*>(new + (s.ny + s.ends + i) * width) + j * ring
            entries = <number*>s.entries + (i * s.nx + j) * (s.band + 1)
            for k in range(ring):  # from the oldest, at `head`, round to the lag 1
                waiting[k] += entries[s.head - k + (ring if k >= s.head else 0)]


cdef inline void absorb_window(
    Window* w, System* s, int channel, number pivot, number* gains
) noexcept nogil:
    """Condition on one channel, whose `pivot` and `gains` are those of the moving states."""
    cdef Py_ssize_t i, j, width = w.width, each = sizeof(vec) // sizeof(number)
    cdef vec* row = w.cross + channel * width
    cdef vec* target
    cdef number gain, inverse = reciprocal(pivot)
    for i in range(channel + 1, s.rows):
        gain, target = gains[i], w.cross + i * width
        for j in range((w.count + each - 1) // each):
            target[j] -= scaled(gain, row[j])
    for i in range(w.count):
        gain, target = mul(inverse, (<number*>row)[i]), w.among + i * width
        (<number*>w.gains)[channel * w.count + i] = gain
        for j in range(i // each + 1):
            target[j] -= scaled(gain, row[j])


cdef inline void turn_window(Window* w, System* s, number* Z) noexcept nogil:
    """Trade the covariances of each channel's newest z for those of its oldest."""
    cdef Py_ssize_t a, i, end, at, ld = s.ld, step = w.width * sizeof(vec) // sizeof(number)
    cdef number* cross = <number*>w.cross
    cdef number* among = <number*>w.among
    cdef number* other
    for a in range(s.nx):
        end, at = s.ny + s.ends + a, oldest(s, a)
        for i in range(s.rows):
            other = among + at * step + at if i == end else cross + i * step + at
            Z[end * ld + i], other[0] = other[0], Z[max(i, end) * ld + min(i, end)]
            Z[i * ld + end] = Z[end * ld + i]
        for i in range(w.count):
            if i != at:
                other = among + max(i, at) * step + min(i, at)
                cross[end * step + i], other[0] = other[0], cross[end * step + i]

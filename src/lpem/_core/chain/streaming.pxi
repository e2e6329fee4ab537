# The errors of a record that arrives in pieces.
#
# The Kalman filter runs `band` steps behind the input. The last predictions of a piece do not
# depend on the inputs still to come, so they are taken with any, and those steps are then undone.

from lpem._core.stream cimport Stream


cdef struct Mark:
    # What the errors and their signals keep outside their arenas.
    Py_ssize_t clock, warm_up
    int count
    bint resting


@cython.final
cdef class Streaming(Stream):
    cdef Errors errors
    cdef Arena arena
    cdef char* saved
    cdef Mark mark

    def __init__(self, Errors errors):
        self.errors, self.nu, self.ny, self.arena = errors, errors.signals.nu, errors.ny, Arena()
        errors.hand_over, errors.c.predictions = -1, True
        errors.c.blocks = errors.arena.take(errors.chunk * errors.ny * errors.ny)
        errors.signals.past = self.arena.take(errors.signals.dead_time * self.nu)
        size = errors.arena.mirror(NULL, False) + errors.signals.arena.mirror(NULL, False)
        self.saved = <char*>self.arena.take(size // sizeof(double))

    cdef void mirror(self, bint restore) noexcept nogil:
        cdef size_t used = self.errors.arena.mirror(self.saved, restore)
        self.errors.signals.arena.mirror(self.saved + used, restore)
        if restore:
            self.errors.clock = self.errors.signals.clock = self.mark.clock
            self.errors.warm_up, self.errors.c.count = self.mark.warm_up, self.mark.count
            self.errors.signals.resting = self.mark.resting
        else:
            self.mark = Mark(
                self.errors.clock, self.errors.warm_up, self.errors.c.count,
                self.errors.signals.resting
            )

    cdef int run(
        self, const double* u, const double* y, Py_ssize_t n,
        double* mean, double* predicted, double* var, bint keep,
    ) except -1 nogil:
        cdef Py_ssize_t i, at, skip, done, ny = self.ny, origin = self.errors.clock
        cdef bint undo = self.errors.band > 0 or not keep
        cdef Py_ssize_t held = self.errors.signals.dead_time * self.nu
        cdef Py_ssize_t fresh = min(n * self.nu, held)
        cdef double* past = self.errors.signals.past
        if n <= 0:
            return 0
        if not keep:
            self.mirror(False)
        for i in range(held if origin == 0 else 0):
            past[i] = u[i % self.nu]
        self.errors.y, self.errors.origin, self.errors.samples = y, origin, origin + n
        self.errors.signals.u, self.errors.signals.origin = u, origin
        self.errors.signals.samples = n
        while True:
            done = self.errors.clock - origin
            if done == n and keep and undo:
                self.mirror(False)
            if not self.errors.advance(<int>min(n - done if done < n else 2**30, 2**30)):
                break
            if done < n:
                memcpy(mean + done * ny, self.errors.signals.mu, self.errors.c.count * ny * 8)
            skip = min(max(origin - self.errors.time, 0), self.errors.count)  # given before
            at = (self.errors.time - origin) * ny
            for i in range(skip * ny, self.errors.count * ny):
                predicted[at + i] = mean[at + i] + self.errors.e[i]
            for i in range(skip * ny * ny, self.errors.count * ny * ny):
                var[at * ny + i] = self.errors.c.blocks[
                    (self.errors.c.count - self.errors.count) * ny * ny + i
                ]
        if undo:
            self.mirror(True)
        if keep and held:
            memmove(past, past + fresh, (held - fresh) * sizeof(double))
            memcpy(past + held - fresh, u + n * self.nu - fresh, fresh * sizeof(double))
        return 0

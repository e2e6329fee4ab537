# A sweep over a record that arrives in pieces.
#
# The Kalman filter runs `band` steps behind the input. The last predictions of a piece do not
# depend on the inputs still to come, so they are taken with any, and those steps are then undone.

from lpem._core.stream cimport Stream


cdef struct Mark:
    # What a sweep and its flow keep outside their arenas.
    Py_ssize_t clock, warm_up
    int count
    bint resting


@cython.final
cdef class Running(Stream):
    cdef Sweep sweep
    cdef Arena arena
    cdef char* saved
    cdef Mark mark

    def __init__(self, Sweep sweep):
        self.sweep, self.nu, self.ny, self.arena = sweep, sweep.flow.nu, sweep.ny, Arena()
        sweep.hand_over, sweep.c.predictions = -1, True
        sweep.c.blocks = sweep.arena.take(sweep.chunk * sweep.ny * sweep.ny)
        sweep.flow.past = self.arena.take(sweep.flow.dead_time * self.nu)
        size = sweep.arena.mirror(NULL, False) + sweep.flow.arena.mirror(NULL, False)
        self.saved = <char*>self.arena.take(size // sizeof(double))

    cdef void mirror(self, bint restore) noexcept nogil:
        cdef size_t used = self.sweep.arena.mirror(self.saved, restore)
        self.sweep.flow.arena.mirror(self.saved + used, restore)
        if restore:
            self.sweep.clock = self.sweep.flow.clock = self.mark.clock
            self.sweep.warm_up, self.sweep.c.count = self.mark.warm_up, self.mark.count
            self.sweep.flow.resting = self.mark.resting
        else:
            self.mark = Mark(
                self.sweep.clock, self.sweep.warm_up, self.sweep.c.count, self.sweep.flow.resting
            )

    cdef int run(
        self, const double* u, const double* y, Py_ssize_t n,
        double* mean, double* predicted, double* var, bint keep,
    ) except -1 nogil:
        cdef Py_ssize_t i, at, skip, done, ny = self.ny, origin = self.sweep.clock
        cdef bint undo = self.sweep.band > 0 or not keep
        cdef Py_ssize_t held = self.sweep.flow.dead_time * self.nu, fresh = min(n * self.nu, held)
        cdef double* past = self.sweep.flow.past
        if n <= 0:
            return 0
        if not keep:
            self.mirror(False)
        for i in range(held if origin == 0 else 0):
            past[i] = u[i % self.nu]
        self.sweep.y, self.sweep.origin, self.sweep.samples = y, origin, origin + n
        self.sweep.flow.u, self.sweep.flow.origin, self.sweep.flow.samples = u, origin, n
        while True:
            done = self.sweep.clock - origin
            if done == n and keep and undo:
                self.mirror(False)
            if not self.sweep.advance(<int>min(n - done if done < n else CHUNK, CHUNK)):
                break
            if done < n:
                memcpy(mean + done * ny, self.sweep.flow.mu, self.sweep.c.count * ny * 8)
            skip = min(max(origin - self.sweep.time, 0), self.sweep.count)  # given before
            at = (self.sweep.time - origin) * ny
            for i in range(skip * ny, self.sweep.count * ny):
                predicted[at + i] = mean[at + i] + self.sweep.e[i]
            for i in range(skip * ny * ny, self.sweep.count * ny * ny):
                var[at * ny + i] = self.sweep.c.blocks[
                    (self.sweep.c.count - self.sweep.count) * ny * ny + i
                ]
        if undo:
            self.mirror(True)
        if keep and held:
            memmove(past, past + fresh, (held - fresh) * sizeof(double))
            memcpy(past + held - fresh, u + n * self.nu - fresh, fresh * sizeof(double))
        return 0

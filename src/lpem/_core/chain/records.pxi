# One `Signals` for many experiments. On a short record, making one costs more than running it.

cdef struct Record:
    const double* u
    const double* y
    Py_ssize_t samples


cdef Record* take_records(Arena arena, experiments) except NULL:
    """Pointers into the experiments, which the caller keeps alive."""
    cdef Record* records = <Record*>arena.take(len(experiments) * sizeof(Record) // 8)
    cdef const double[:, ::1] u, y
    cdef Py_ssize_t i
    for i, experiment in enumerate(experiments):
        u, y = experiment.u, experiment.y
        records[i].u, records[i].samples = &u[0, 0] if u.shape[1] else NULL, u.shape[0]
        records[i].y = &y[0, 0] if y.shape[1] else NULL
    return records


cdef char* snapshot(Arena arena, Arena store) except NULL:
    """A copy in `store` from which `arena.mirror` restores."""
    cdef char* saved = <char*>store.take(arena.mirror(NULL, False) // sizeof(double))
    arena.mirror(saved, False)
    return saved


@cython.final
cdef class Rewind:
    """Takes fresh signals to the start of each of `count` records in turn.

    If there are `starts`, jets of a state for each record, the signals must have been given one.
    """

    cdef Signals signals
    cdef Arena store
    cdef const double[:, :, ::1] starts
    cdef bint started
    cdef char* saved
    cdef Py_ssize_t clock
    cdef bint resting

    def __init__(self, Signals signals, const double[:, :, ::1] starts, Py_ssize_t count):
        self.signals, self.clock, self.resting = signals, signals.clock, signals.resting
        if starts is not None and signals.states:
            if (starts.shape[0], starts.shape[1]) != (count, signals.states):
                raise ValueError(f"the start states must have shape {(count, signals.states)}")
            self.starts, self.started = starts, True
        if count > 1:
            self.store = Arena()
            self.saved = snapshot(signals.arena, self.store)

    cdef void to(self, const Record* records, Py_ssize_t index) noexcept nogil:
        cdef Py_ssize_t i, j, at = 0
        cdef Filter* f
        if index:
            self.signals.arena.mirror(self.saved, True)
            self.signals.clock, self.signals.resting = self.clock, self.resting
            self.signals.active = self.signals.stride
        self.signals.u, self.signals.samples = records[index].u, records[index].samples
        for i in range(self.signals.filters if self.started else 0):
            f = self.signals.bank + i
            for j in range(f.order):
                memcpy(
                    f.z + j * f.stride, &self.starts[index, at, 0],
                    min(self.starts.shape[2], f.stride) * sizeof(double),
                )
                at += 1


def means(Signals signals, experiments):
    """μ of the experiments end to end, as jets, each from the signals's own start."""
    cdef Py_ssize_t e, at = 0, count = len(experiments)
    cdef Arena arena = Arena()
    cdef Record* records = take_records(arena, experiments)
    cdef Rewind rewind = Rewind(signals, None, count)
    for e in range(count):
        at += records[e].samples
    result = np.empty((at, signals.ny, 1 + signals.lanes))
    cdef double[:, :, ::1] out = result
    with nogil:
        at = 0
        for e in range(count):
            rewind.to(records, e)
            signals.write(signals.mu, signals.ny, &out[at, 0, 0])
            at += signals.samples
    return result

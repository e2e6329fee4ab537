# One flow for many experiments. On a short record, making a flow costs more than running it.

cdef struct Record:
    const double* u
    const double* y
    Py_ssize_t samples
    Py_ssize_t first_block, phase  # where its scores go, and how far into that block it starts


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
    """Takes a fresh flow to the start of each of `count` records in turn.

    If there are `starts`, one to a row, the flow must have been given a start state too.
    """

    cdef Flow flow
    cdef Arena store
    cdef const double* starts
    cdef char* saved
    cdef Py_ssize_t clock
    cdef bint resting

    def __init__(self, Flow flow, const double[:, ::1] starts, Py_ssize_t count):
        self.flow, self.clock, self.resting = flow, flow.clock, flow.resting
        if starts is not None and flow.states:
            if starts.shape[0] != count or starts.shape[1] != flow.states:
                raise ValueError(f"the start states must have shape {(count, flow.states)}")
            self.starts = &starts[0, 0]
        if count > 1:
            self.store = Arena()
            self.saved = snapshot(flow.arena, self.store)

    cdef void to(self, const Record* records, Py_ssize_t index) noexcept nogil:
        cdef Py_ssize_t i, j, at = index * self.flow.states
        if index:
            self.flow.arena.mirror(self.saved, True)
            self.flow.clock, self.flow.resting = self.clock, self.resting
            self.flow.active = self.flow.stride
        self.flow.u, self.flow.samples = records[index].u, records[index].samples
        for i in range(self.flow.filters if self.starts != NULL else 0):
            for j in range(self.flow.bank[i].order):
                self.flow.bank[i].z[j * self.flow.stride] = self.starts[at]
                at += 1


def final_states(Flow flow, experiments, const double[:, ::1] starts):
    """The state that each experiment leaves, from its start or else from the equilibrium."""
    cdef Py_ssize_t e, i, j, at, count = len(experiments)
    cdef Arena arena = Arena()
    cdef Record* records = take_records(arena, experiments)
    cdef Rewind rewind = Rewind(flow, starts, count)
    result = np.empty((count, flow.states))
    cdef double[:, ::1] out = result
    with nogil:
        for e in range(count):
            rewind.to(records, e)
            flow.run_to(flow.samples)
            at = 0
            for i in range(flow.filters):
                for j in range(flow.bank[i].order):
                    out[e, at] = flow.bank[i].z[j * flow.stride]
                    at += 1
    return result


def means(Flow flow, experiments):
    """μ of the experiments end to end, as jets, each from the flow's own start."""
    cdef Py_ssize_t e, at = 0, count = len(experiments)
    cdef Arena arena = Arena()
    cdef Record* records = take_records(arena, experiments)
    cdef Rewind rewind = Rewind(flow, None, count)
    for e in range(count):
        at += records[e].samples
    result = np.empty((at, flow.ny, 1 + flow.lanes))
    cdef double[:, :, ::1] out = result
    with nogil:
        at = 0
        for e in range(count):
            rewind.to(records, e)
            flow.write(flow.mu, flow.ny, &out[at, 0, 0])
            at += flow.samples
    return result

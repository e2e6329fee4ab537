# The kernels of the block models, compiled once for each instruction set.

include "vector.pxi"
include "filter.pxi"
include "table.pxi"
include "hermite.pxi"
include "flow.pxi"
include "rewind.pxi"
include "source.pxi"
include "system.pxi"
include "window.pxi"
include "kalman.pxi"
include "sweep.pxi"
include "running.pxi"

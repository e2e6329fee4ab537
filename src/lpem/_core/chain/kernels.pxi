# The kernels of the block models, compiled once for each instruction set.

include "../vector.pxi"
include "../filter.pxi"
include "table.pxi"
include "hermite.pxi"
include "mean.pxi"
include "records.pxi"
include "noise.pxi"
include "system.pxi"
include "window.pxi"
include "kalman.pxi"
include "errors.pxi"
include "streaming.pxi"

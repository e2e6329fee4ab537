from collections.abc import Sequence

from lpem.data.signals import Array

def filtered_regression(
    signals: Array,
    weights: Array,
    edges: Sequence[int],
    counts: Sequence[int],
    delays: Sequence[int],
    a: Array,
    centre: float,
    residuals: Array | None = None,
) -> tuple[float, Array, Array]: ...

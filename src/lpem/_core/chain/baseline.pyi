from collections.abc import Sequence
from typing import Any

from lpem._core.stream import Stream
from lpem.data.signals import Array, Experiment

class Table:
    def __init__(
        self, edges: Array, samples: Array, to_powers: Array, parts: Array, straight: bool
    ) -> None: ...
    def __call__(self, m: Array) -> Array: ...

class Signals:
    lanes: int
    def __init__(
        self,
        layout: Any,
        jets: Array,
        curves: Any,
        u: Array,
        initial: str,
        start: Array | None,
        lead_in: int,
        chunk: int,
        levels: Sequence[float],
        slow_states: dict[int, Array],
    ) -> None: ...
    def state(self, time: int) -> Array: ...
    def whole(self, latent: bool = False) -> Array: ...

class Errors:
    def __init__(
        self, signals: Signals | None, columns: Array | None, y: Array, noise: Any
    ) -> None: ...
    def sums(self, criterion: int, experiments: Sequence[Experiment], *rest: Any) -> Array: ...
    def rows(self, criterion: int, experiments: Sequence[Experiment], *rest: Any) -> Any: ...
    def errors(
        self, sequential: bool, blocks: bool = False, ahead: int = 0
    ) -> tuple[Array, Array]: ...
    def covariance(self) -> Array: ...

def smoothed(
    m: Array,
    sigma: Array,
    reach: float,
    nodes: Array,
    weights: Array,
    samples: Array,
    terms: int,
    rest: bool,
    scale: float,
) -> Array: ...
def means(signals: Signals, experiments: Sequence[Experiment]) -> Array: ...
def noise_variances(description: Any, jets: Array) -> Array: ...

class Streaming(Stream):
    def __init__(self, errors: Errors) -> None: ...

from collections.abc import Sequence
from typing import Any

from lpem._core.stream import Stream
from lpem.signals import Array, Experiment

class PivotError(Exception): ...

class Table:
    def __init__(
        self, edges: Array, samples: Array, to_powers: Array, parts: Array, straight: bool
    ) -> None: ...
    def __call__(self, m: Array) -> Array: ...

class Flow:
    lanes: int
    def __init__(
        self,
        layout: Any,
        jets: Array,
        curves: Any,
        u: Array,
        initial: str,
        start: Array | None,
        by_state: bool,
        lead_in: int,
    ) -> None: ...
    def state(self, time: int) -> Array: ...
    def signals(self, latent: bool = False) -> Array: ...

class Sweep:
    def __init__(self, flow: Flow | None, columns: Array | None, y: Array, noise: Any) -> None: ...
    def sums(
        self,
        criterion: int,
        block: int,
        memory: int,
        experiments: Sequence[Experiment],
        starts: Array | None,
        noise_starts: Array | None,
        since: Sequence[int] | None,
    ) -> tuple[Array, Array | None]: ...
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
def final_states(flow: Flow, experiments: Sequence[Experiment], starts: Array | None) -> Array: ...
def means(flow: Flow, experiments: Sequence[Experiment]) -> Array: ...
def noise_variances(description: Any, jets: Array) -> Array: ...

class Running(Stream):
    def __init__(self, sweep: Sweep) -> None: ...

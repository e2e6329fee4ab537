from collections.abc import Iterator, Sequence
from typing import Any

from lpem.data.signals import Array, Experiment

NEVER: int

class ChainAt:
    model: Any
    layout: Any
    jets: Array
    values: Array
    initial: str
    first: int
    second: int
    w_settling: int
    form: Any
    memory: int
    def __init__(
        self,
        model: Any,
        layout: Any,
        theta: Array,
        initial: str,
        directions: Array | None,
        form: Any,
    ) -> None: ...
    def noise_settling(self, name: str, rows: Any) -> int: ...
    def signals(
        self,
        u: Array,
        start: Array | None,
        samples: int,
        covariance: bool = False,
        lead_in: int = 0,
    ) -> Any: ...
    def begun(
        self,
        experiments: Sequence[Experiment],
        starts: Array | None,
        samples: int,
        covariance: bool,
    ) -> tuple[Any, Array | None]: ...
    def noise(self, signals: Any, samples: int) -> tuple[Any, ...]: ...

class ChainEvaluator:
    def __init__(
        self,
        model: Any,
        layout: Any,
        experiments: Sequence[Experiment],
        initial: str,
        samples: int,
        criterion: int,
        weight: tuple[ChainAt, Array | None] | None,
        limits: Array | None,
    ) -> None: ...
    def sums(
        self, theta: Array, directions: Array, starts: Array | None, which: list[int] | None
    ) -> Array: ...
    def rows(self, theta: Array, directions: Array, starts: Array | None) -> Iterator[Array]: ...

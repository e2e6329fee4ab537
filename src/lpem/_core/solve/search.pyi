from collections.abc import Callable
from typing import Any

from lpem.data.signals import Array

class Linearisation:
    value: float
    criterion: float
    occam: float
    blurred: bool
    x: Array
    z: Array
    R: Array
    states: Array | None
    slopes: Array | None
    def __init__(self, value: float, z: Array, R: Array) -> None: ...

class Restart(Exception): ...
class Stop(Exception): ...

class Search:
    linearise: Callable[[Array, Linearisation | None, float], Linearisation]
    lower: Array
    upper: Array
    at: Linearisation
    max_iter: int
    iterations: int
    samples: int
    likelihood: bool
    wary: bool
    unit: float
    first_value: float
    crawls: bool
    theta: Array
    outer: int
    scale: Array
    expected: float
    held: list[int]
    def __init__(
        self, linearise: Any, start: Array, lower: Array, upper: Array, **options: Any
    ) -> None: ...
    def visit(self, x: Array) -> Linearisation | None: ...
    def judge(self) -> None: ...
    def stalled(self) -> Stop: ...
    def resolution(self) -> float: ...
    def first_radius(self) -> float: ...
    def residuals(self, point: Array) -> Array: ...
    def jacobian(self, point: Array) -> Array: ...
    def step_linear(self) -> None: ...

from collections.abc import Sequence
from typing import Any

from lpem._core.solve.search import Linearisation
from lpem.data.signals import Array

class Objective:
    evaluator: Any
    theta: Array
    searched: Any
    def __init__(
        self,
        evaluator: Any,
        theta: Array,
        searched: Any,
        samples: int,
        likelihood: bool,
        prior: tuple[Array, Array, Array, Array] | None = None,
        penalty: tuple[Array, Array] | None = None,
        gains: Sequence[tuple[Array, Any]] = (),
        basis: Array | None = None,
        tail: float = 2,
    ) -> None: ...
    def coordinates(self, x: Array) -> Array: ...
    def sharp(self, x: Array) -> Linearisation: ...
    def __call__(
        self, x: Array, near: Linearisation | None = None, slack: float = 0
    ) -> Linearisation: ...

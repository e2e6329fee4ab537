from typing import Any

from lpem.data.signals import Array

class Callback:
    name: str
    nx: int
    rows: int
    size: int
    samples: int
    def __init__(
        self, fn: Any, name: str, nx: int, rows: int, size: int, u: Array, p: dict[str, Any]
    ) -> None: ...
    def __call__(self, x: Array, t: int) -> Array: ...

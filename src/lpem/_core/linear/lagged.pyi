from typing import Any

from lpem.data.signals import Array

def lagged_gram(z: Array, seen: Any, lags: int, means: Array | None = None) -> Array: ...

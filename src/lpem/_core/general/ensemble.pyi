from typing import Any

from lpem._core.general.callback import Callback
from lpem.data.signals import Array
from lpem.errors import Infeasible

class Lattice:
    def __init__(self, quantiles: Array, powers: Any, seed: int) -> None: ...
    def draws(self, first: int, count: int) -> Array: ...

class Tally:
    mean: Array
    band: Array
    def __init__(self, entries: int, size: int, width: int) -> None: ...

def refusal(name: str, values: Array, sample: int) -> Infeasible: ...
def propagate(
    f: Callback,
    g: Callback,
    x: Array,
    root: Array,
    noise: Lattice | Array,
    first: int,
    last: int,
    tally: Tally,
) -> None: ...
def add_products(y: Array, centre: Array, products: Array) -> None: ...

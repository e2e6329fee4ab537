import numpy as np
from numpy.typing import NDArray

from lpem._core.general.callback import Callback
from lpem.data.signals import Array

class Bank:
    def __init__(
        self,
        a: Array,
        b: Array,
        g: Array,
        start: Array,
        seen: NDArray[np.uint8],
        first: int,
        blur: Array | None = None,
    ) -> None: ...
    @property
    def precision(self) -> Array: ...
    def innovations(self, measured: Array, z: Array) -> Array: ...

class Lookahead:
    def __init__(self, bank: Bank, r: Array, mean: Array, var: Array) -> None: ...
    @property
    def precision(self) -> Array: ...

class MarginalFilter:
    sampled: int
    clipped: bool
    def __init__(
        self,
        hidden: Bank,
        output: Bank,
        m: Array,
        r: Array,
        x: Array,
        log_weights: Array,
        f: Array,
        coarse: int,
        cut: float,
        ahead: Lookahead | None,
    ) -> None: ...
    def run(
        self, samples: int, particles: int, merge_from: int, discount: float, seed: int
    ) -> Array | None: ...

def conditional_chain(
    hidden: Bank,
    output: Bank,
    m: Array,
    r: Array,
    f: Array,
    low: float,
    high: float,
    reference: Array | None,
    count: int,
    seed: int,
) -> Array: ...
def conditional_states(
    f: Callback,
    g: Callback,
    noise: Array,
    y: Array,
    whiten_y: Array,
    whiten_w: Array,
    reference: Array | None,
    seed: int,
) -> Array: ...
def along(fn: Callback, path: Array) -> Array: ...

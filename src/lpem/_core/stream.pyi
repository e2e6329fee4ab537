from lpem.data.signals import Array

class Stream:
    nu: int
    ny: int
    def __call__(self, u: Array, y: Array, keep: bool = True) -> tuple[Array, Array, Array]: ...
    def step(self, u: float, y: float) -> tuple[float, float]: ...

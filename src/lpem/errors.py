"""The errors that a search recovers from by shortening its step."""


class Infeasible(ValueError):
    """The moments do not exist at this θ. A search shortens its step; elsewhere it is an error."""


class NotPositiveDefinite(Infeasible):
    """Σ has a pivot that is not positive."""

    def __init__(self, sample: int) -> None:
        super().__init__(sample)
        self.sample = sample

    def __str__(self) -> str:
        return (
            f"the covariance is not positive definite at sample {self.sample}: the outputs before "
            "it leave no variance there. Does the model lack measurement noise?"
        )


def unstable(what: str) -> Infeasible:
    """The error for a filter that must be stable."""
    return Infeasible(f"{what} is unstable: it has a pole on or outside the unit circle")

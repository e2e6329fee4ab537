"""Where each coefficient of a chain sits in the array of jets that the kernels read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lpem._core.poles import settling_time
from lpem.blocks.block import Block
from lpem.blocks.noise import Noise
from lpem.blocks.nonlinear import Nonlinearity
from lpem.blocks.param import Coefficient, Parameters, has_param
from lpem.blocks.tf import TF
from lpem.signals import Array

Matrix = tuple[tuple[TF, ...], ...]
_SILENCE = Noise(0.0)
#: The longest delay that stays in its filter, where each sample of it is a state.
SHORT_DELAY = 8
_MAX_UNSHARED = 1000


class Links(NamedTuple):
    """The blocks of y = G2 f(G1 f0(u) + w) + v + offset. A link that is absent is `()`."""

    f0: tuple[Nonlinearity, ...]
    G1: Matrix
    w: tuple[Noise, ...]
    f: tuple[Nonlinearity, ...]
    G2: Matrix
    v: tuple[Noise, ...]
    offset: tuple[Coefficient, ...]

    def blocks(self) -> Iterator[Block]:
        """Every block, in the order of the signal."""
        for link in self[:-1]:
            for entry in link:
                yield from entry if isinstance(entry, tuple) else (entry,)

    def terms(self) -> tuple[Coefficient, ...]:
        """Every coefficient, in the same order."""
        return *(c for block in self.blocks() for c in block.terms), *self.offset


class FilterRows(NamedTuple):
    """b₀..bₙ start at `row`, and a₀..aₙ follow; a short delay is leading zeros of b.

    `source` is a tap for the block that the input enters, and otherwise a channel of f.
    """

    row: int
    order: int
    source: int
    target: int


class Tap(NamedTuple):
    """An input, read `lag` samples late."""

    channel: int
    lag: int


class NoiseRows(NamedTuple):
    """From `row`: b and a of each channel's filter, all of one order, then the covariance of e."""

    row: int
    order: int
    onsets: tuple[int, ...]  # the sample at which a channel starts from rest; -1 if stationary

    def filter_row(self, channel: int) -> int:
        return self.row + channel * (2 * self.order + 2)

    def variance_row(self, channel: int) -> int:
        return self.filter_row(len(self.onsets)) + channel * (len(self.onsets) + 1)


class Layout:
    """The structure of a chain as row numbers. It does not depend on the parameters' values.

    A long delay costs no state: its filter reads the input late, through a `Tap`. One that all of
    G2 shares commutes with f and with w, so it goes to the taps too, and postpones w and f.
    """

    def __init__(self, links: Links, parameters: Parameters) -> None:
        self._rows: list[Coefficient] = []
        self.f0 = [self._add(f.terms) for f in links.f0]
        #: The samples by which everything before G2 runs late.
        self.postponed = _shared_delay(links.G2) if links.G1 else 0
        self.taps: list[Tap] = []
        self.G1 = self._add_tapped(links.G1)
        self.f = [self._add(f.terms) for f in links.f]
        self.G2 = self._add_inner(links.G2) if links.G1 else self._add_tapped(links.G2)
        #: The first outputs, which inputs from before the record reach through a tap.
        self.dead_time = max((tap.lag for tap in self.taps), default=0)
        self.offset = self._add(links.offset)
        ny, nx = len(links.offset), len(links.G1) or len(links.G2[0] if links.G2 else ())
        nu = len(links.G1[0]) if links.G1 else nx
        self.w = self._add_noise(links.w, nx if links.w else 0, lifted=True)
        self.v = self._add_noise(links.v, ny, lifted=False)
        #: A zero, then the stationary variance of w in each channel, which a point fills in.
        self.variances = self._add([0.0] * (1 + nx))
        self.sizes = (nu, nx, ny, sum(f.order for f in self.G1 + self.G2))
        #: For each filter of G1 and G2, whether a search must keep it stable.
        matrices = links.G1 + links.G2
        self.guarded = [has_param(g.den_terms) for r in matrices for g in r]
        self._constant, matrix = parameters.affine(self._rows)
        self._used = np.nonzero(matrix)
        self._gain = matrix[self._used]
        self._shift = self._constant[self._used[0]]
        self._blank: tuple[Any, Array] = (None, self._constant[:, None])

    def jets(self, theta: Array, directions: Array | None) -> Array:
        """Each row's value, then its derivative along each direction."""
        rows, index = self._used
        if directions is None:
            jets = self._constant[:, None].copy()
        else:
            key, (known, blank) = (directions.shape, directions.tobytes()), self._blank
            if key != known:  # a search asks for the same directions again and again
                blank = np.zeros((len(self._constant), 1 + directions.shape[1]))
                blank[:, 0] = self._constant
                blank[rows, 1:] = self._gain[:, None] * directions[index]
                self._blank = key, blank
            jets = blank.copy()
        jets[:, 0][rows] = self._shift + self._gain * theta[index]
        return jets

    def invertible(self, theta: Array) -> bool:
        """Whether every noise filter is free of delay and has its zeros inside the unit circle."""
        values = self.jets(theta, None)[:, 0]
        numerators = (
            polynomials(values, rows.filter_row(channel), rows.order)[0]
            for rows in (self.w, self.v)
            for channel in range(len(rows.onsets))
        )
        return all(b[0] and settling_time(b) >= 0 for b in numerators)

    def _add(self, coefficients: Sequence[Coefficient]) -> int:
        self._rows.extend(coefficients)
        return len(self._rows) - len(coefficients)

    def _add_filter(self, tf: TF, delay: int, order: int) -> int:
        b, a = [*[0.0] * delay, *tf.num_terms], [1.0, *tf.den_terms]
        return self._add([*b, *[0.0] * (order + 1 - len(b)), *a, *[0.0] * (order + 1 - len(a))])

    def _placed(self, tf: TF, delay: int, source: int, target: int) -> FilterRows:
        order = max(tf.na, delay + tf.nb - 1)
        return FilterRows(self._add_filter(tf, delay, order), order, source, target)

    def _add_tapped(self, matrix: Matrix) -> list[FilterRows]:
        filters: list[FilterRows] = []
        taps: dict[Tap, int] = {}
        for target, row in enumerate(matrix):
            for channel, tf in enumerate(row):
                lag = tf.delay if tf.delay > SHORT_DELAY else 0
                source = taps.setdefault(Tap(channel, lag + self.postponed), len(taps))
                filters.append(self._placed(tf, tf.delay - lag, source, target))
        self.taps += taps
        return filters

    def _add_inner(self, matrix: Matrix) -> list[FilterRows]:
        excess = max((tf.delay for row in matrix for tf in row), default=0) - self.postponed
        if excess > _MAX_UNSHARED:
            raise ValueError(
                f"the delays in G2 differ by {excess} samples, and the limit is {_MAX_UNSHARED}; "
                "give each channel's delay to G1, or shift the outputs"
            )
        return [
            self._placed(tf, max(tf.delay - self.postponed, 0), source, target)
            for target, row in enumerate(matrix)
            for source, tf in enumerate(row)
        ]

    def _add_noise(self, noises: tuple[Noise, ...], channels: int, lifted: bool) -> NoiseRows:
        filters: list[tuple[TF, int]] = []
        onsets: list[int] = []
        cov: list[list[Coefficient]] = [[0.0] * channels for _ in range(channels)]
        for noise in noises or (_SILENCE,) * channels:
            # A delay that a block's channels share only postpones the noise, and costs no state.
            first, shared = len(filters), min(h.delay for h in noise.filters)
            filters += [(h, h.delay - shared) for h in noise.filters]
            onset = shared + self.postponed * lifted
            onsets += [onset if noise.initial == "zero" else -1] * noise.channels
            pairs = ((i, j) for i in range(first, len(filters)) for j in range(first, i + 1))
            for (i, j), term in zip(pairs, noise.var_terms, strict=True):
                cov[i][j] = cov[j][i] = term
        # A lifted noise must be a function of its state alone, which takes one more.
        order = max((max(h.na, delay + h.nb - 1 + lifted) for h, delay in filters), default=0)
        row = len(self._rows)
        for h, delay in filters:
            self._add_filter(h, delay, order)
        self._add([term for line in cov for term in line])
        return NoiseRows(row, order, tuple(onsets))


def _shared_delay(matrix: Matrix) -> int:
    """The delay of every filter that passes anything, if it is long."""
    delay = min((tf.delay for row in matrix for tf in row if tf.num_terms != (0,)), default=0)
    return delay if delay > SHORT_DELAY else 0


def polynomials(values: Array, row: int, order: int) -> tuple[Array, Array]:
    """(b, a) of the filter at `row`."""
    return values[row : row + order + 1], values[row + order + 1 : row + 2 * order + 2]

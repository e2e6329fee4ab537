"""Where each coefficient of a chain sits in the array of jets that the kernels read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lpem.blocks.block import Block
from lpem.blocks.noise import Noise
from lpem.blocks.nonlinear import Nonlinearity, Polynomial
from lpem.blocks.param import Coefficient, Param, Parameters, has_param
from lpem.blocks.shift import padded
from lpem.blocks.tf import TF
from lpem.data.signals import Array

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

    def filters(self) -> list[TF]:
        """Those of G1 and then of G2, row by row."""
        return [G for row in self.G1 + self.G2 for G in row]

    def shares_poles(self) -> bool:
        """Whether G and H have one estimated denominator for each output, as in ARMAX."""
        noises = [H for noise in self.v for H in noise.filters]
        return (
            bool(self.G2 and noises)
            and not self.G1
            and any(has_param(H.den_terms) for H in noises)
            and all(
                H.delay == 0 and (G.den_terms == H.den_terms or G.terms == (0,))
                for row, H in zip(self.G2, noises, strict=True)
                for G in row
            )
        )


class FilterRows(NamedTuple):
    """b₀..bₙ start at `row`, and a₀..aₙ follow; a short delay is leading zeros of b.

    They are about the `centre`, as in filter.pxi. `source` is a tap for the block that the input
    enters, and otherwise a channel of f.
    """

    row: int
    order: int
    source: int
    target: int
    centre: float


class Tap(NamedTuple):
    """An input, read `lag` samples late."""

    channel: int
    lag: int


class NoiseRows(NamedTuple):
    """From `row`: b and a of each channel's filter, all of one order, then the covariance of e."""

    row: int
    order: int
    onsets: tuple[int, ...]  # the sample at which a channel starts from rest; -1 if stationary
    #: Those of filters that have the states of G; empty for a normalised lattice.
    centres: tuple[float, ...] = ()

    def filter_row(self, channel: int) -> int:
        return self.row + channel * (2 * self.order + 2)

    def variance_row(self, channel: int) -> int:
        return self.filter_row(len(self.onsets)) + channel * (len(self.onsets) + 1)


class Layout:
    """The structure of a chain as row numbers. It does not depend on the parameters' values.

    A long delay costs no state: its filter reads the input late, through a `Tap`. One that all of
    G2 shares commutes with f and with w, so it goes to the taps too, and postpones w and f.

    Where G and H share their poles, all their filters have one order. As a `predictor`, v then
    starts at rest and has G's own states, so that only H⁻¹ need be stable.
    """

    def __init__(self, links: Links, parameters: Parameters, predictor: bool = False) -> None:
        self._parameters, self.predictor = parameters, predictor
        #: Row r of the jets is constant[r] plus gains[k] · x[columns[k]] wherever rows[k] is r.
        self.constant: Any = []
        self._entries: list[tuple[int, int, float]] = []
        #: The order of every filter, if G and H share their poles.
        self.common = _common_order(links) if links.shares_poles() else 0
        self.f0 = [self._add(f.terms) for f in links.f0]
        #: The samples by which everything before G2 runs late.
        self.postponed = _shared_delay(links.G2) if links.G1 else 0
        self.taps: list[Tap] = []
        self.G1 = self._add_tapped(links.G1)
        self.f = [self._add(f.terms) for f in links.f]
        G2 = _with_noise_poles(links) if self.common else links.G2
        self.G2 = self._add_inner(G2) if links.G1 else self._add_tapped(G2)
        #: The first outputs, which inputs from before the record reach through a tap.
        self.dead_time = max((tap.lag for tap in self.taps), default=0)
        self.offset = self._add(links.offset)
        ny, nx = len(links.offset), len(links.G1) or len(links.G2[0] if links.G2 else ())
        nu = len(links.G1[0]) if links.G1 else nx
        self.w = self._add_noise(links.w, nx if links.w else 0, lifted=True)
        self.v = self._add_noise(links.v, ny, lifted=False)
        #: A zero, then the stationary variance of w in each channel, which `ChainAt` fills in.
        self.variances = self._add([0.0] * (1 + nx))
        self.sizes = (nu, nx, ny, sum(f.order for f in self.G1 + self.G2))
        #: For each filter of G1 and G2, whether it must be stable.
        self.guarded = [has_param(G.den_terms) and not predictor for G in links.filters()]
        #: Whether any f0 does more than pass its input on, as that of a linear model does.
        self.bent = any(not isinstance(f, Polynomial) or f.terms != (0, 1) for f in links.f0)
        entries = np.array(self._entries).reshape(-1, 3).T
        self.constant, self.gains = np.array(self.constant), entries[2].copy()
        self.rows, self.columns = entries[:2].astype(np.intp, order="C")
        del self._parameters, self._entries

    def _add(self, coefficients: Sequence[Coefficient], matrix: Array | None = None) -> int:
        """Append the coefficients, or `matrix` times them."""
        first = len(self.constant)
        self.constant += [0.0] * (len(coefficients) if matrix is None else len(matrix))
        for k, c in enumerate(coefficients):
            for i, factor in [(k, 1.0)] if matrix is None else enumerate(matrix[:, k].tolist()):
                self.constant[first + i] += factor * (c.shift if isinstance(c, Param) else c)
                if isinstance(c, Param) and factor:
                    column = self._parameters.index[c.name]
                    self._entries.append((first + i, column, factor * c.gain))
        return first

    def _centre(self, terms: Sequence[Coefficient]) -> float:
        last, parameters = terms[-1], self._parameters
        return float(isinstance(last, Param) and parameters.local[parameters.index[last.name]])

    def _add_filter(self, tf: TF, delay: int, order: int, centre: float) -> int:
        first = len(self.constant)
        for terms, lead in (tf.num_terms, delay), ((1.0, *tf.den_terms), 0):
            own, spare = self._centre(terms), order + 1 - lead - len(terms)
            self._add([0.0] * lead)
            if own or centre:
                self._add(terms, padded(len(terms), own, len(terms) + spare, centre))
            else:
                self._add([*terms, *[0.0] * spare])
        return first

    def _placed(self, tf: TF, delay: int, source: int, target: int) -> FilterRows:
        order, centre = self.common or own_order(tf, delay), self._centre((1.0, *tf.den_terms))
        return FilterRows(self._add_filter(tf, delay, order, centre), order, source, target, centre)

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
        row, centres = len(self.constant), [0.0] * channels
        if shared_states := self.predictor and not lifted:
            order, onsets = self.common, [0] * channels
            centres = [self._centre((1.0, *h.den_terms)) for h, _ in filters]
        for (h, delay), centre in zip(filters, centres, strict=True):
            self._add_filter(h, delay, order, centre)
        self._add([term for line in cov for term in line])
        return NoiseRows(row, order, tuple(onsets), tuple(centres) if shared_states else ())


def own_order(tf: TF, delay: int | None = None) -> int:
    """The states of a filter that keeps this much of its delay; by default, a short one."""
    if delay is None:
        delay = tf.delay if tf.delay <= SHORT_DELAY else 0
    return max(tf.na, delay + tf.nb - 1)


def _common_order(links: Links) -> int:
    return max(map(own_order, links.filters() + [H for noise in links.v for H in noise.filters]))


def _with_noise_poles(links: Links) -> Matrix:
    """G2, in which a pair that is left out has the poles of its output too."""
    noises = [H for noise in links.v for H in noise.filters]
    return tuple(
        tuple(G if G.na == H.na else TF([0], [1, *H.den_terms]) for G in row)
        for row, H in zip(links.G2, noises, strict=True)
    )


def _shared_delay(matrix: Matrix) -> int:
    """The delay of every filter that passes anything, if it is long."""
    delay = min((tf.delay for row in matrix for tf in row if tf.num_terms != (0,)), default=0)
    return delay if delay > SHORT_DELAY else 0


def polynomials(values: Array, row: int, order: int) -> tuple[Array, Array]:
    """(b, a) of the filter at `row`."""
    return values[row : row + order + 1], values[row + order + 1 : row + 2 * order + 2]

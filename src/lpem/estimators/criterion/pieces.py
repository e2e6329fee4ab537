"""Experiments cut into the pieces whose criteria the jackknife combines."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from lpem.estimators.criterion.weights import Index
from lpem.signals import Array, Data, Experiment

_HEAD = 24  # the fewest samples in a head, if that is at most half of the experiment
_POOLED = 4096


@dataclass(frozen=True, eq=False)
class Replicas(Data):
    """Simulated copies of one set of experiments, which are to be treated as that set would be."""

    copies: int = 1


def originals(data: Data) -> int:
    """The number of experiments, not counting replicas."""
    return len(data) // data.copies if isinstance(data, Replicas) else len(data)


class Pieces:
    """All experiments, then their heads or first halves, then any second halves.

    Short experiments are halved if they `may_halve`, and lively ones in any case.
    """

    def __init__(self, data: Data, dead_time: int, may_halve: bool) -> None:
        whole = data.experiments
        u, y = (np.concatenate([getattr(e, name) for e in whole]) for name in "uy")
        lengths = np.array([len(e.u) for e in whole])
        first = np.cumsum(lengths) - lengths
        # Lengths count the samples that have an output; `before[t]` of them precede the sample t.
        before = np.append(0, np.cumsum(~np.isnan(y).all(axis=1)))
        seen = before[first + lengths] - before[first]

        def after(samples: Index) -> Index:
            return np.searchsorted(before, before[first] + samples, side="right") - 1 - first

        #: The number of experiments, and those of them that are cut.
        self.count, self.cut = len(whole), np.flatnonzero(seen > 1)
        head = np.maximum(seen // 4, np.minimum(seen // 2, _HEAD))
        cuts = np.where(seen > 1, after(np.minimum(head, round(8 * originals(data) ** (1 / 3)))), 0)
        self.halves = bool(may_halve and seen.mean() <= 4 * _HEAD) or any(
            _lively(signal, lengths, cuts) for signal in (*u.T, *y.T)
        )
        cuts = (after(seen // 2) if self.halves else cuts)[self.cut]
        #: For each piece: its experiment, its samples there, and what it counts for.
        self.owners = np.concatenate([np.arange(self.count), *[self.cut] * (1 + self.halves)])
        self.since, self.until = np.zeros_like(self.owners), lengths[self.owners]
        self.until[self.count : self.count + len(cuts)] = cuts
        if self.halves:  # the second begins with the inputs that its first output needs
            self.since[self.count + len(cuts) :] = cuts - dead_time
        self.factor = np.where(np.arange(len(self.owners)) < self.count, 1.0, -1.0)
        self.factor[self.cut] += self.halves
        self.experiments = [
            *whole,
            *(
                Experiment(whole[i].u[a:b], whole[i].y[a:b]).without_first(dead_time)
                for i, a, b in self.spans[self.count :]
            ),
        ]
        #: The output values that the pieces count in all.
        self.samples = data.observed
        if not self.halves:
            entries = np.append(0, np.cumsum((~np.isnan(y)).sum(axis=1)))
            self.samples -= int((entries[first[self.cut] + cuts] - entries[first[self.cut]]).sum())
        chosen = whole[:: math.ceil(len(u) / _POOLED)]
        u = np.concatenate([e.u[: _POOLED // len(chosen)] for e in chosen])
        #: A sample of all inputs, end to end.
        self.pool = Experiment(u, np.empty((len(u), 0)))

    @property
    def spans(self) -> list[list[int]]:
        """`owners`, `since` and `until`, piece by piece."""
        return np.column_stack([self.owners, self.since, self.until]).tolist()

    def scores(self, by_piece: Array, block: int) -> Array:
        """The pieces' scores, added up in the blocks of the whole experiments."""
        ends = -(-self.until // block)
        counts = ends - self.since // block
        totals = np.cumsum(counts)
        shifts = (totals - counts)[self.owners] + ends - totals
        targets = np.arange(len(by_piece)) + np.repeat(shifts, counts)
        total = np.zeros((totals[self.count - 1], by_piece.shape[1]))
        np.add.at(total, targets, by_piece * np.repeat(self.factor, counts)[:, None])
        return total


def _lively(signal: Array, lengths: Index, cuts: Index) -> bool:
    """Whether a signal varies more in the heads than after them, as in step or release tests."""
    first, seen = np.cumsum(lengths) - lengths, ~np.isnan(signal)
    edges, values = np.column_stack([first, first + cuts]).ravel(), np.where(seen, signal, 0.0)
    counts = np.add.reduceat(seen, edges, dtype=np.intp)
    with np.errstate(all="ignore"):
        means = np.add.reduceat(values, first) / (counts[::2] * (cuts > 0) + counts[1::2])
        power = np.add.reduceat(seen * (values - np.repeat(means, lengths)) ** 2, edges) / counts
        ratios = np.log(power[::2] / power[1::2])
    ratios = ratios[np.isfinite(ratios) & (cuts > 0)]
    if not len(ratios):
        return False
    return bool(ratios.mean() > min(0.7, 0.05 + 3 * ratios.std() / math.sqrt(len(ratios))))

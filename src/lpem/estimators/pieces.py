"""Experiments cut into the pieces whose criteria the jackknife combines."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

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
        seen = [np.flatnonzero(~np.isnan(e.y).all(axis=1)) for e in whole]
        owners = [i for i, rows in enumerate(seen) if len(rows) > 1]
        lengths = np.array([len(seen[i]) for i in owners], dtype=np.intp)
        # What the head leaves of b falls with its length, and matters more with more experiments.
        kept = np.maximum(lengths // 4, np.minimum(lengths // 2, _HEAD))
        kept = np.minimum(kept, round(8 * originals(data) ** (1 / 3)))
        cuts = [int(seen[i][n]) for i, n in zip(owners, kept, strict=True)]
        short = lengths.sum() <= 4 * _HEAD * len(owners)
        halves = (short and may_halve) or _lively([whole[i] for i in owners], cuts)
        if halves:
            cuts = [int(seen[i][len(seen[i]) // 2]) for i in owners]
        #: The number of experiments, those of them that are cut, and whether that is in halves.
        self.halves = bool(halves)
        self.count, self.cut = len(whole), np.array(owners, dtype=np.intp)
        self.owners = np.concatenate([np.arange(self.count), *[self.cut] * (1 + halves)])
        self.rows = [slice(0, len(e)) for e in whole] + [slice(0, cut) for cut in cuts]
        if halves:  # the second begins early enough to hold the inputs that its first output needs
            pairs = zip(owners, cuts, strict=True)
            self.rows += [slice(cut - dead_time, len(whole[i])) for i, cut in pairs]
        self.experiments = [
            Experiment(whole[i].u[rows], whole[i].y[rows]).without_first(dead_time)
            for i, rows in zip(self.owners.tolist(), self.rows, strict=True)
        ]
        #: The samples of its experiment that come before each piece.
        self.since = np.array([rows.start for rows in self.rows])
        #: What each piece counts for in the criterion.
        self.factor = np.where(np.arange(len(self.rows)) < self.count, 1.0, -1.0)
        self.factor[self.cut] += halves
        #: The output values that it counts in all.
        self.samples = data.observed
        if not halves:
            self.samples -= Data(tuple(self.experiments[self.count :])).observed
        chosen = whole[:: math.ceil(sum(map(len, whole)) / _POOLED)]
        u = np.concatenate([e.u[: _POOLED // len(chosen)] for e in chosen])
        #: A sample of all inputs, end to end.
        self.pool = Experiment(u, np.empty((len(u), 0)))

    def scores(self, by_piece: Array, block: int) -> Array:
        """The pieces' scores, added up in the blocks of the whole experiments."""
        ends = -(-np.array([rows.stop for rows in self.rows]) // block)
        counts = ends - self.since // block
        totals = np.cumsum(counts)
        shifts = (totals - counts)[self.owners] + ends - totals
        targets = np.arange(len(by_piece)) + np.repeat(shifts, counts)
        total = np.zeros((totals[self.count - 1], by_piece.shape[1]))
        np.add.at(total, targets, by_piece * np.repeat(self.factor, counts)[:, None])
        return total


def _lively(experiments: list[Experiment], cuts: list[int]) -> bool:
    """Whether u or y varies more in the heads than after them, as in step or release tests."""
    if not experiments:
        return False
    lengths = np.array([len(e) for e in experiments])
    first = np.cumsum(lengths) - lengths
    edges = np.column_stack([first, first + cuts]).ravel()
    signals = np.hstack([np.concatenate([getattr(e, name) for e in experiments]) for name in "uy"])
    for signal in signals.T:
        seen = ~np.isnan(signal)
        values, counts = np.where(seen, signal, 0.0), np.add.reduceat(seen, edges, dtype=float)
        with np.errstate(all="ignore"):
            means = np.add.reduceat(values, first) / np.add.reduceat(seen, first, dtype=float)
            power = (
                np.add.reduceat(seen * (values - np.repeat(means, lengths)) ** 2, edges) / counts
            )
            ratios = np.log(power[::2] / power[1::2])
        ratios = ratios[np.isfinite(ratios)]
        if len(ratios) and ratios.mean() > min(0.7, 0.05 + 3 * ratios.std() / len(ratios) ** 0.5):
            return True
    return False

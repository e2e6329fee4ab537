"""From a fitted surrogate to the user's model, block by block down the chain."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lpem.blocks.nonlinear import DeadZone, Nonlinearity, Saturation, Spline
from lpem.blocks.param import Coefficient, Param
from lpem.blocks.tf import TF
from lpem.estimators.starts.curves import Curve, Match, matched, spread_knots
from lpem.estimators.starts.shapes import is_unknown, nearest
from lpem.estimators.starts.spectrum import noise_variances
from lpem.estimators.starts.surrogate import Surrogate
from lpem.models.chain import Chain
from lpem.models.gauge import inner_signal
from lpem.models.moves import static_gain
from lpem.signals import Array, Data

_SHARES = (np.arange(96) + 0.5) / 96
_OMEGA = np.linspace(0, np.pi, 65)[1:]


def transferred(surrogate: Surrogate, fitted: Chain, starts: list[Array], data: Data) -> Chain:
    """The user's model with the unknown values of its filters and curves taken from `fitted`.

    `starts` are the start states of that fit, if it has any.
    `data` is all that the fit will see, uncentred: splines are placed over its range.
    """
    return _Transfer(surrogate, fitted, data).run(starts)


def assigned(model: Chain, terms: Sequence[Coefficient], wanted: Array) -> Chain:
    """`model` with the unknown parameters among `terms` as near to `wanted` as they can be."""
    p = model.parameters
    return model.valued(
        {
            name: float(np.clip(value, p.lower[p.index[name]], p.upper[p.index[name]]))
            for name, value in nearest(tuple(terms), wanted).items()
            if np.isnan(p.values[p.index[name]])
        }
    )


class _Transfer:
    def __init__(self, surrogate: Surrogate, fitted: Chain, data: Data) -> None:
        self.surrogate, self.fitted, self.found = surrogate, fitted, fitted.links
        self.model = surrogate.model
        self.whole = surrogate.shifted(data)
        #: By how much each of the surrogate's last curves lies above the user's.
        self.constants: list[float] = []

    def run(self, starts: list[Array]) -> Chain:
        for link in ("G1", "G2"):
            for G, H in self._pairs(link):
                self.model = assigned(self.model, G.den_terms, H.den[1:])
        u = np.concatenate([e.u for e in self.whole])
        level, slow = self.surrogate.level, self.surrogate.remembers_its_start(self.fitted)
        if not self.found.G1:
            gains = [self._last_curve("f0", j, one, level[j], 1.0) for j, one in enumerate(u.T)]
        else:
            # The curve is known only where x has been, and a slow filter keeps its start.
            part, starts = (self.surrogate.data, starts) if slow else (self.whole, [])
            x = inner_signal(self.fitted, part, self.surrogate.initial, starts)
            # The surrogate's z is gain · (the user's z) + constant.
            inputs = [Match({}, 1.0, 0.0, 1.0, -mean) for mean in level]
            if self.found.f0:
                inputs = [self._input_curve(j, one, None, 0.0) for j, one in enumerate(u.T)]
            gains = [self._middle(i, one, u, inputs) for i, one in enumerate(x.T)]
            if self.found.f0:
                for j, match in enumerate(inputs):
                    self._keep("f0", j, match)
        for k, (G, H) in enumerate(self._pairs("G2")):
            self.model = assigned(self.model, G.num_terms, gains[k % len(gains)] * H.values[: H.nb])
        if slow:  # then the residuals cannot tell it
            statics = [[static_gain(G) for G in row] for row in self.found.G2]
            lifts = np.dot(statics, self.constants) if statics else np.array(self.constants)
            offset = lifts + [float(c) for c in self.found.offset]
            self.model = assigned(self.model, self.model.links.offset, offset)
        return self.model

    def _pairs(self, link: str) -> list[tuple[TF, TF]]:
        rows = zip(getattr(self.model.links, link), getattr(self.found, link), strict=True)
        return [pair for ours, theirs in rows for pair in zip(ours, theirs, strict=True)]

    def _input_curve(self, j: int, u: Array, gain: float | None, constant: float) -> Match:
        grid, level = np.quantile(u, _SHARES), self.surrogate.level[j]
        f = self._placed("f0", j, u + level)
        firmness = 1e-3 if gain is None else 1.0
        return matched(f, Curve(grid, self.found.f0[j](grid), 1.0, level, gain, constant, firmness))

    def _middle(self, i: int, x: Array, u: Array, inputs: list[Match]) -> float:
        """Settle row i of G1 and f[i]; return the factor for the filters after f[i]."""
        row, found = self.model.links.G1[i], self.found.G1[i]
        static = np.nan_to_num([static_gain(H) for H in found], posinf=0.0)
        static *= self.surrogate.initial != "zero" or bool(self.found.f0)
        nums = [m.gain * H.values[: H.nb] for m, H in zip(inputs, found, strict=True)]
        scale = _factor([G.num_terms for G in row], nums)
        # A lone f0 can supply the gain that G1 lacks, and the constant that f lacks.
        lone = (
            self.model.links.f0[0]
            if self.found.f0 and len(self.found.G1) == len(row) == 1
            else None
        )
        lends_gain = (
            lone is not None and scale is not None and not isinstance(lone, Saturation | DeadZone)
        )
        lends_constant = (
            lone is not None
            and lone.lifted(lone.values, 1.0) is not None
            and is_unknown(lone.terms[0])
            and not all(map(is_unknown, self.model.links.f[i].terms))
            and abs(static[0]) > 0.1 * _typical_gain(found[0])
        )
        level = -float(static @ [m.constant for m in inputs])
        before = self.model
        match = self._match("f", i, x, level, None if lends_gain else scale, lends_constant)
        if scale is None and (bounded := _within([G.num_terms for G in row], nums, match.scale)):
            self.model = before
            match = self._match("f", i, x, level, bounded, lends_constant)
        if lends_gain or lends_constant:
            gain = inputs[0].gain * (scale / match.scale if lends_gain and scale else 1.0)
            constant = inputs[0].constant - (
                match.shift / match.scale / static[0] if lends_constant else 0
            )
            inputs[0] = self._input_curve(0, u[:, 0], gain, constant)
            nums = [gain * found[0].values[: found[0].nb]]
        for G, num in zip(row, nums, strict=True):
            self.model = assigned(self.model, G.num_terms, match.scale * num)
        return match.gain

    def _last_curve(self, link: str, i: int, x: Array, level: float, scale: float) -> float:
        return self._match(link, i, x, level, scale, False).gain

    def _match(
        self, link: str, i: int, x: Array, level: float, scale: float | None, free_shift: bool
    ) -> Match:
        """Settle the last nonlinearity, whose input is scale · (x + level)."""
        gain: float | None = 1.0
        static, typical, output = 1.0, 1.0, i
        if self.found.G2:
            column = [row[i] for row in self.found.G2]
            terms = [row[i].num_terms for row in self.model.links.G2]
            nums = [H.values[: H.nb] for H in column]
            gain = _factor(terms, nums)
            static, typical, output = static_gain(column[0]), _typical_gain(column[0]), 0
        grid = np.quantile(x, _SHARES)
        curve = Curve(
            grid + level,
            getattr(self.found, link)[i](grid),
            scale,
            None if free_shift else 0.0,
            gain,
        )
        if link == "f" and self.model.links.w:  # a known noise sets the unit of x
            variance = noise_variances(self.model.links.w)[i]
            curve = curve._replace(spread=3 * np.sqrt(variance) if variance > 0 else 1.0)
        offset = self.model.links.offset[output]
        alone = not self.found.G2 or len(self.found.G2) == len(self.found.G2[0]) == 1
        f = getattr(self.model.links, link)[i]
        if (
            not isinstance(offset, Param)
            and alone
            and any(map(is_unknown, f.terms))
            and np.isfinite(static)
            and static
        ):
            constant = (offset - float(self.found.offset[output])) / static
            curve = curve._replace(constant=constant, firmness=min(abs(static) / typical, 1.0))
        if isinstance(f, Spline) and f.knots is None:
            scale = scale or curve.spread / (float(x.std()) or 1.0)
            curve, f = curve._replace(scale=scale), self._placed(link, i, scale * (x + level))
        if isinstance(f, Spline) and curve.scale and f.movable:
            grid = np.sort(np.append(grid, np.asarray(f.knots) / curve.scale - level))
            curve = curve._replace(x=grid + level, y=getattr(self.found, link)[i](grid))
        match = matched(f, curve)
        if gain is None and (bounded := _within(terms, nums, match.gain)):
            match = matched(f, curve._replace(gain=bounded))
        self._keep(link, i, match)
        self.constants[i : i + 1] = [match.constant]
        return match

    def _placed(self, link: str, i: int, x: Array) -> Nonlinearity:
        blocks = list(getattr(self.model.links, link))
        if isinstance(blocks[i], Spline) and blocks[i].knots is None:
            blocks[i] = blocks[i].placed(spread_knots(x, len(blocks[i].terms)))
            self.model = self.model.with_links(**{link: tuple(blocks)})
        return blocks[i]

    def _keep(self, link: str, i: int, match: Match) -> None:
        terms = [Param(name) for name in match.values]
        self.model = assigned(self.model, terms, np.array(list(match.values.values())))


def _factor(terms: Sequence[Sequence[Coefficient]], nums: Sequence[Array]) -> float | None:
    """The factor on `nums` that the known `terms` call for, or None if they leave it free."""
    known, found = np.array([float(c) for one in terms for c in one]), np.concatenate(nums)
    found, known = found[~np.isnan(known)], known[~np.isnan(known)]
    return float(known @ known / (found @ known)) if found @ known else None


def _within(
    terms: Sequence[Sequence[Coefficient]], nums: Sequence[Array], factor: float
) -> float | None:
    """A factor that brings more of `nums` within the bounds of `terms` than `factor` does."""
    pairs = zip((c for one in terms for c in one), np.concatenate(nums), strict=True)
    ranges = [
        np.sort((c.shift + c.gain * np.array(c.bounds)) / found)
        for c, found in pairs
        if isinstance(c, Param) and c.bounds and found
    ]
    if not ranges:
        return None
    low, high = np.transpose(ranges)
    edges = np.unique(np.append(ranges, [0, factor]))
    edges = edges[np.isfinite(edges)]
    trials = np.concatenate([[factor, -factor], 2 * edges[[0, -1]], (edges[1:] + edges[:-1]) / 2])
    met = ((low <= trials[:, None]) & (trials[:, None] <= high)).sum(axis=1) * (trials != 0)
    return float(trials[met.argmax()]) if met.argmax() else None


def _typical_gain(G: TF) -> float:
    return float(np.sqrt(np.mean(np.abs(G.frequency_response(_OMEGA)) ** 2))) or 1.0

"""A stand-in for the user's chain, on which the filters are searched.

It has the user's filter shapes, no process noise, and for each nonlinearity a curve that is
linear in its values. So it needs no start for them, and is the same in any units.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from lpem.blocks.noise import Noise
from lpem.blocks.nonlinear import Nonlinearity, Polynomial, Spline
from lpem.blocks.param import Param
from lpem.blocks.tf import TF
from lpem.estimators.starts.approximation import joined, regress, skipped
from lpem.estimators.starts.curves import spread_knots
from lpem.estimators.starts.shapes import Filter, Shape, fitted_row, is_unknown, through
from lpem.estimators.starts.sketches import Sketch, Sketcher, features, strongest_mix
from lpem.estimators.starts.splits import with_a_pair_moved, without_cancelled
from lpem.models.chain import Chain
from lpem.signals import Array, Data, Experiment

_KNOTS = 9
_LEAD = 120
_FAINT = 250.0  # noise variances


class Surrogate:
    """Turns sketches into chains that fit `self.data`, which has the input centred."""

    def __init__(self, model: Chain, data: Data, initial: str) -> None:
        self.model, self.initial, links = model, initial, model.links
        #: Whether f0 is searched too. If it is known, its output is the input here.
        self.bent_input = any(is_unknown(c) for f in links.f0 for c in f.terms) or any(
            isinstance(f, Spline) and f.knots is None for f in links.f0
        )
        self.bent_input |= not links.G1
        self.level = np.zeros(data.nu)
        if initial != "zero":
            self.level = np.concatenate([e.u for e in self.shifted(data)]).mean(axis=0)
        self.data = self.shifted(data)
        self.G1, self.G2 = ([[Shape(G) for G in row] for row in G] for G in (links.G1, links.G2))
        delay = sum(
            max((G.delay for row in rows for G in row), default=0) for rows in (self.G1, self.G2)
        )
        self.lead = min(_LEAD, max(map(len, data))) + delay
        self.record = joined(self.data, initial, self.lead)
        self.seen = ~np.isnan(self.record.y).all(axis=1)
        self.sketcher = Sketcher(self.record, self.G1, self.G2, self.bent_input)

    @cached_property
    def track(self) -> tuple[Data, str]:
        """The data on which sketches race, and how they start.

        A search for unknown start states costs more than the rest of a short run. `record` skips
        the outputs that they reach instead, unless a filter never forgets.
        """
        shapes = [shape for row in (*self.G1, *self.G2) for shape in row]
        if self.initial != "estimate" or any(shape.integrates for shape in shapes):
            return self.data, self.initial
        return Data((self.record,)), "periodic"

    def remembers_its_start(self, chain: Chain) -> bool:
        """Whether an unknown start reaches outputs that `track` has kept."""
        if self.track[0] is self.data:
            return False
        filters = [G for row in (*chain.links.G1, *chain.links.G2) for G in row]
        slowest = max(np.abs(G.poles).max(initial=0.0) for G in filters)
        typical = int(np.median([len(e) for e in self.data]))
        return bool(slowest ** skipped(typical, self.lead) > 0.1)

    def shifted(self, data: Data) -> Data:
        """`data` with the surrogate's input."""
        experiments = []
        for e in data:
            u, f0 = e.u, self.model.links.f0
            if f0 and not self.bent_input:
                u = np.column_stack([f(x) for f, x in zip(f0, u.T, strict=True)])
            experiments.append(Experiment(u - self.level, e.y))
        return Data(tuple(experiments))

    @cached_property
    def weight(self) -> Chain | None:
        """A model whose Σ has the colour of the errors, or None if they are nearly white.

        Plain sums of strongly coloured errors rest on so few independent values that the search
        would fit the noise. With many unknown starts even a little colour matters: a pole near 1
        would give each experiment a level of its own, and gain more than the true model does.
        """
        many = self.initial == "estimate" and len(self.data) > 4
        if not (many or (self.G1 and self.G2)):
            return None
        whiteners = [whitener for whitener, _ in self.sketcher.whitened_residuals]
        least = 1.05 if many else 2
        if max(one @ one for one in whiteners) < least:
            return None
        return self.model.with_links(
            f0=(),
            G1=(),
            w=(),
            f=(),
            G2=((TF([0]),) * self.data.nu,) * self.data.ny,
            v=tuple(Noise(1.0, TF([1], whitener)) for whitener in whiteners),
            offset=(0.0,) * self.data.ny,
        )

    def completed(self, sketch: Sketch) -> Chain:
        """The chain with the sketch's filters, and everything else by least squares."""
        links, y = self.model.links, self.record.y
        f0: list[Nonlinearity] = []
        x, G1 = self.record.u, []
        if links.G1:
            if self.bent_input:
                for j, (u, z) in enumerate(zip(x.T, sketch.z.T, strict=True)):
                    curve = self._curve(links.f0[j], u)
                    bend = regress(_basis(curve, u[self.seen]), z[self.seen])
                    f0.append(_free(curve, f"f0 {j}", bend))
                x = np.column_stack([f(u) for f, u in zip(f0, x.T, strict=True)])
            signals = np.column_stack([through(row, x) for row in sketch.G1])
            sizes = signals[self.seen].std(axis=0)
            sizes[sizes == 0] = 1
            G1 = [[G.times(1 / k) for G in row] for row, k in zip(sketch.G1, sizes, strict=True)]
            x = signals / sizes
        G2 = self._back_filters(x, sketch.dens2) if links.G2 else []
        curves = [self._curve(f, one) for f, one in zip(links.f or links.f0, x.T, strict=True)]
        values, offset = _curve_values(
            [_basis(f, one) for f, one in zip(curves, x.T, strict=True)], G2, y
        )
        f = [_free(curve, f"f {i}", values[i]) for i, curve in enumerate(curves)]
        return self.model.with_links(
            f0=tuple(f0 if links.G1 else f),
            G1=_blocks("G1", self.G1, G1),
            w=(),
            f=tuple(f if links.G1 else ()),
            G2=_blocks("G2", self.G2, G2),
            v=(Noise(1.0),) * len(offset),
            offset=tuple(Param(f"offset {o}", c) if G2 else c for o, c in enumerate(offset)),
        )

    def without_hidden_modes(self, chain: Chain) -> list[Chain]:
        """`chain` without its slow poles that a zero cancels, or nothing if it has none.

        The input hardly reaches such a mode, so it serves only to fit noise, by its start state.
        """
        links = chain.links
        G1, G2 = ([[Filter.of(G) for G in row] for row in rows] for rows in (links.G1, links.G2))
        found = False
        for rows, shapes in ((G1, self.G1), (G2, self.G2)):
            for row, row_shapes in zip(rows, shapes, strict=True):
                for j, shape in enumerate(row_shapes):
                    if reduced := without_cancelled(row[j].num, row[j].den):
                        row[j], found = shape.filter(*reduced), True
        if not found:
            return []
        z = self.record.u
        if links.f0:
            z = np.column_stack([f(u) for f, u in zip(links.f0, z.T, strict=True)])
        return [self.completed(Sketch(z, G1, [[G.den for G in row] for row in G2]))]

    def with_faint_modes_moved(self, chain: Chain, unit: float) -> list[Chain]:
        """Chains that these data can hardly tell from `chain`, with a resonance elsewhere.

        A mode that the other filter damps may show only in a longer record. `unit` is the noise
        variance.
        """
        if not self.sketcher.single_path:
            return []
        G1, G2 = Filter.of(chain.links.G1[0][0]), Filter.of(chain.links.G2[0][0])
        u = self.record.u
        target, found = G1(G2(u))[:, 0], []
        scale = np.nanvar(self.record.y) / (target.var() or 1.0) / unit
        for G, other, shape in ((G1, G2, self.G1[0][0]), (G2, G1, self.G2[0][0])):
            x = other(u)
            for dens in with_a_pair_moved(G.den):
                dens = [shape.denominator(den) for den in dens if len(den) == len(G.den)]
                fits = [fitted_row([shape], [den], x, target)[0] for den in dens]
                misfits = [scale * np.sum((H(x)[:, 0] - target) ** 2) for H in fits]
                if fits and min(misfits) < _FAINT:
                    H = fits[int(np.argmin(misfits))]
                    first, second = (H, G2) if G is G1 else (G1, H)
                    found.append(self.completed(Sketch(u, [[first]], [[second.den]])))
        return found

    def _curve(self, f: Nonlinearity, x: Array) -> Nonlinearity:
        """The kind of curve that stands in for `f` on the input `x`."""
        if isinstance(f, Polynomial) and len(f.terms) <= 6:
            return Polynomial([0] * max(len(f.terms), 2))
        count = int(np.clip(self.sketcher.samples // 30, 4, _KNOTS))
        return Spline(spread_knots(x[self.seen], count, 0.005), [0] * count)

    def _back_filters(self, x: Array, dens: list[list[Array]]) -> list[list[Filter]]:
        """G2, by giving each bend of x a numerator of its own and keeping their common part."""
        bends = [features(one) for one in x.T]
        parts: list[list[Array]] = [[] for _ in bends]
        for shapes, row, y in zip(self.G2, dens, self.record.y.T, strict=True):
            thrice = ([item for item in items for _ in range(3)] for items in (shapes, row))
            filters = fitted_row(*thrice, np.hstack(bends), y / (np.nanstd(y) or 1))  # type: ignore[call-arg, arg-type]
            for i, bend in enumerate(bends):
                parts[i].append(
                    np.column_stack([G(bend[:, 0]) for G in filters[3 * i : 3 * i + 3]])
                )
        s = np.column_stack(
            [b @ strongest_mix(np.vstack(p)) for b, p in zip(bends, parts, strict=True)]
        )
        return [
            fitted_row(shapes, row, s, y)
            for shapes, row, y in zip(self.G2, dens, self.record.y.T, strict=True)
        ]


def _basis(curve: Nonlinearity, x: Array) -> Array:
    return curve.gradient(x, curve.values).T


def _free(curve: Nonlinearity, name: str, values: Array) -> Nonlinearity:
    return curve.with_terms(Param(f"{name} c{k}", c) for k, c in enumerate(values.tolist()))


def _blocks(name: str, shapes: list[list[Shape]], filters: list[list[Filter]]) -> tuple:
    return tuple(
        tuple(shape.block(f"{name} {i} {j}", filters[i][j]) for j, shape in enumerate(row))
        for i, row in enumerate(shapes)
    )


def _curve_values(
    bases: list[Array], G2: list[list[Filter]], y: Array
) -> tuple[list[Array], list[float]]:
    """Each curve's values and each output's offset, by least squares."""
    ny = y.shape[1]
    if not G2:
        return [regress(basis, one) for basis, one in zip(bases, y.T, strict=True)], [0.0] * ny
    sizes = np.nan_to_num(np.nanstd(y, axis=0))
    sizes[sizes == 0] = 1
    # Bases without their means leave the offset to the constant, whatever G2's static gain is.
    means = [basis.mean(axis=0) for basis in bases]
    columns = [
        np.hstack(
            [G(b - m) for G, b, m in zip(row, bases, means, strict=True)]
            + [np.tile(one, (len(y), 1))]
        )
        / size
        for row, one, size in zip(G2, np.eye(ny), sizes, strict=True)
    ]
    solution = regress(np.vstack(columns), (y / sizes).T.ravel())
    *values, offset = np.split(solution, np.cumsum([basis.shape[1] for basis in bases]))
    constants = [regress(basis, np.ones(len(y))) for basis in bases]
    values = [c - (m @ c) * one for c, m, one in zip(values, means, constants, strict=True)]
    return values, offset.tolist()

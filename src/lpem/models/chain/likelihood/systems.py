"""The chain y = G2 f(m + w) + v + offset as the particle kernels take it, in lanes of θ.

Given the scalar x = m + w the chain is linear and Gaussian, so only x is sampled. Two Kalman
filters carry the rest: one predicts x from its past, and one predicts y from its past and f(x).
An unknown start is a wide Gaussian state in those filters, and is integrated out with them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lpem._core.linear.filtering import filtered
from lpem._core.particles.filters import Bank
from lpem.blocks.block import Block
from lpem.blocks.noise import Noise
from lpem.blocks.tf import TF
from lpem.data.signals import Array, Experiment
from lpem.errors import Infeasible
from lpem.models.chain.likelihood.banks import Observer, product

if TYPE_CHECKING:
    from lpem.models.chain.model import Chain

#: The variance of the unknown input before a record, over that of the input in it.
_START_VARIANCE = 9.0
_CONTROL = 1e-7


class System(NamedTuple):
    """One experiment as the kernels take it. Signals are (N, L)."""

    hidden_form: Observer
    output_form: Observer
    hidden: Bank
    output: Bank
    m: Array
    #: y without the offset and the response to everything that is not sampled; 0 if missing.
    r: Array
    #: The coefficients of f, (terms, L).
    c: Array
    #: Samples before the first x that is random.
    quiet: int
    #: The first samples, which are left out as inputs from before the record reach them.
    skipped: int
    #: For the last lanes, the map from their x back to that of lane 0; see `with_controls`.
    controls: tuple[Callable[[Array], Array], ...] = ()

    def with_controls(self) -> System:
        """With the last two lanes made the same model for a shifted and for a stretched x.

        Their scores are zero but for Monte Carlo noise. Most noise in the other scores comes from
        holding x fixed while f or m moves, and is the same noise, so it can be regressed out.
        """
        m, form = self.m, self.hidden_form
        centre, shift = m[:, 0].mean(), _CONTROL * float(np.abs(form.g[:, 0]).max())
        m[:, -2] += shift
        m[:, -1] += _CONTROL * (m[:, -1] - centre)
        form.g[:, -1] *= 1 + _CONTROL
        form.start[-1] *= (1 + _CONTROL) ** 2
        return self._replace(
            hidden=form.bank(np.ones(len(m), bool), self.quiet),
            controls=(lambda x: x - shift, lambda x: centre + (x - centre) / (1 + _CONTROL)),
        )


class Systems:
    """The `System`s of a chain with one signal through f."""

    def __init__(self, model: Chain, initial: str) -> None:
        links = model.links
        self.model, self.initial = model, initial
        self.f, self.w, self.v = links.f[0], links.w[0], links.v[0]
        self.H_w, self.H_v = self.w.H, self.v.H
        self.G2 = links.G2[0][0] if links.G2 else TF([1])
        self.filtered = order(self.G2) > 0
        #: The filters of G1 whose start state is unknown, with their input channels.
        self.unknown = [
            (channel, G)
            for channel, G in enumerate(links.G1[0] if links.G1 and initial == "estimate" else ())
            if order(G)
        ]
        denominators = {G.den_terms: G for G in (self.H_w, *(G for _, G in self.unknown))}
        self.factors = list(denominators.values())
        self.front, self.quiet = model.front(), model.quiet()
        self._maps: dict[int, tuple[Array, Array]] = {}
        #: The part of G2's delay that m takes over. From rest, the whole delay needs no state.
        self.postponed = 0 if initial == "zero" else model.layout.postponed
        self.dead_time = model.dead_time(initial)
        #: For how many samples G1 and w have run when the first output counts.
        self.lead = max(self.dead_time - self.postponed, 0)

    def at(self, thetas: Array, experiment: Experiment) -> System:
        """One experiment in the lanes `thetas`."""
        skipped, delay = min(self.dead_time, len(experiment) - 1), self.G2.delay - self.postponed
        N, y = len(experiment) - skipped, experiment.y[skipped:]
        m = np.roll(self._mean(self.front, thetas, experiment), self.postponed, axis=0)[skipped:]
        c = self._values(self.f, thetas)
        hidden = self._hidden_form(thetas, experiment)
        b, a = self._fraction(self.G2, thetas)
        C, D = self._fraction(self.H_v, thetas)
        drive = product(b, D)
        g = product(C, a) * self._deviation(self.v, thetas)
        unknown = self.filtered and self.initial != "zero"
        states = len(drive) + delay * unknown
        stationary = self.v.initial == "stationary" or skipped > 0
        output = Observer.of(product(a, D), drive, g, stationary, states)
        quiet = 0 if self.unknown or self._w_has_run else late(self.w)
        if self.filtered:
            r = y - self._mean(self.quiet, thetas, experiment)[skipped:]
            spread, variance = np.sqrt(hidden.start[:, 0, 0]), np.empty(m.shape[1])
            for lane in range(m.shape[1]):
                z, *sides = self.f.evaluate(
                    m[:, lane] + [[0], [-spread[lane]], [spread[lane]]], c[:, lane]
                )
                variance[lane] = np.mean((sides - z) ** 2)
                variance[lane] += _START_VARIANCE * z.var() * (self.initial == "estimate")
                z[:quiet] = 0
                # The noise-free output less this response from rest leaves the part not sampled.
                r[:, lane] += filtered(_delayed(b, delay)[:, lane], a[:, lane], z)
            if unknown:
                output = output.with_unknown_past(_delayed(drive, delay), variance, N)
            m, quiet = _delayed(m, delay)[:N], quiet + delay
        else:
            constant, matrix = self.model.parameters.affine(self.model.links.offset)
            r = y - (constant[:, None] + matrix @ thetas).sum(axis=0)
            for t in range(min(quiet, N)):
                r[t] -= b[0] * [
                    self.f.evaluate(x, k)[0] for x, k in zip(m[t, :, None], c.T, strict=True)
                ]
        seen = ~np.isnan(y[:, 0])
        r[~seen] = 0
        banks = hidden.bank(np.ones(N, bool), quiet), output.bank(seen)
        return System(hidden, output, *banks, m, r, c, quiet, skipped)

    def merge_from(self, system: System, thetas: Array) -> int:
        """The sample from which the last x is the whole state, so that quadrature is exact."""
        if self.H_w.nb > 1 or self.H_w.na > 1 or system.output_form.has_memory:
            return len(system.m)
        form = system.hidden_form
        if len(form.a) == 1:
            return 0
        # G1's unknown start is part of the state until it has decayed well below the noise.
        radius = max(
            np.abs(np.roots(self._fraction(G, thetas)[1][:, 0])).max(initial=0.1)
            for _, G in self.unknown
        )
        decay = math.log(1e-2 * abs(form.g[0, 0]) / math.sqrt(form.start[0, 0, 0]))
        return len(form.a) + int(decay / min(math.log(radius), -1e-9))

    def curves(self, x: Array, c: Array) -> Array:
        """f(x) in each lane, (len(x), L)."""
        if not self.f.admits(c[:, 0]):
            raise Infeasible(f"these values define no {type(self.f).__name__}")
        values = np.repeat(self.f.evaluate(x, c[:, 0])[:, None], c.shape[1], axis=1)
        for lane in np.flatnonzero((c != c[:, :1]).any(axis=0)):
            values[:, lane] = self.f.evaluate(x, c[:, lane])
        if not np.isfinite(values).all():
            bad = x[~np.isfinite(values).all(axis=1)][0]
            raise Infeasible(f"f({bad:.6g}) is not finite, and the process noise can reach it")
        return values

    @property
    def _w_has_run(self) -> bool:
        periodic = self.initial == "periodic" and self.postponed > 0
        return self.w.initial == "stationary" or self.lead > 0 or periodic

    def _mean(self, part: Chain, thetas: Array, experiment: Experiment) -> Array:
        """The output (N, L) of a noise-free part of the chain."""
        own = thetas[[self.model.parameters.index[name] for name in part.parameters.names]]
        changes = own[:, 1:] - own[:, :1]
        point = part.at(own[:, 0].copy(), self.initial, changes if changes.size else None)
        value, lanes = point.mean(experiment)
        result = np.repeat(value, thetas.shape[1], axis=1)
        result[:, 1 : 1 + lanes.shape[2]] += lanes[:, 0]
        return result

    def _values(self, block: Block, thetas: Array) -> Array:
        if id(block) not in self._maps:
            self._maps[id(block)] = self.model.parameters.affine(block.terms)
        constant, matrix = self._maps[id(block)]
        return constant[:, None] + matrix @ thetas

    def _fraction(self, G: TF, thetas: Array) -> tuple[Array, Array]:
        """The numerator after its delay, and the denominator."""
        values = self._values(G, thetas)
        return values[: G.nb], np.concatenate([np.ones_like(values[:1]), values[G.nb :]])

    def _deviation(self, noise: Noise, thetas: Array) -> Array:
        variance = self._values(noise, thetas)[0]
        if not variance.min() > 0:
            raise Infeasible("a noise variance is not positive")
        return np.sqrt(variance)

    def _hidden_form(self, thetas: Array, experiment: Experiment) -> Observer:
        """w, and the response of G1 to its unknown start, over their common denominator."""

        def expanded(G: TF) -> Array:
            others = (
                self._fraction(o, thetas)[1] for o in self.factors if o.den_terms != G.den_terms
            )
            return reduce(product, others, self._fraction(G, thetas)[0])

        den = reduce(product, (self._fraction(G, thetas)[1] for G in self.factors))
        g = expanded(self.H_w) * self._deviation(self.w, thetas)
        drives = [_delayed(expanded(G), G.delay * (G.delay > self.lead)) for _, G in self.unknown]
        states = max(map(len, drives), default=1)
        form = Observer.of(den, g[:0], g, self._w_has_run, states)
        for (channel, _), drive in zip(self.unknown, drives, strict=True):
            u = experiment.u[:, channel]
            if f0 := self.model.links.f0:
                lanes = self._values(f0[channel], thetas).T
                u = np.column_stack([f0[channel].evaluate(u, c) for c in lanes])
            variance = np.broadcast_to(_START_VARIANCE * u.var(axis=0), thetas.shape[1])
            form = form.with_unknown_past(drive, variance, len(u))
        return form


def order(G: TF) -> int:
    """The number of states of a filter whose delay is held in states."""
    return max(G.na, G.delay + G.nb - 1)


def late(noise: Noise) -> int:
    """The number of samples before a noise that starts at rest has any effect."""
    return noise.H.delay if noise.initial == "zero" else 0


def _delayed(rows: Array, delay: int) -> Array:
    return np.concatenate([np.zeros((delay, rows.shape[1])), rows])

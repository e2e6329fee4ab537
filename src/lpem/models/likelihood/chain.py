"""The chain y = G2 f(m + w) + v + offset for particle methods.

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

from lpem._core.particles import Bank, MarginalFilter, conditional_chain
from lpem.blocks.block import Block
from lpem.blocks.noise import Noise
from lpem.blocks.nonlinear import Polynomial
from lpem.blocks.tf import TF
from lpem.errors import Infeasible
from lpem.models.likelihood.banks import Form, product
from lpem.models.likelihood.hidden import DISCOUNT, RUNS, Degenerate, Hidden
from lpem.models.likelihood.nodes import FINEST, nodes
from lpem.signals import Array, Experiment

if TYPE_CHECKING:
    from lpem.models.chain import Chain

#: The variance of the unknown input before a record, over that of the input in it.
_START_VARIANCE = 9.0
_REACH = 7.0  # standard deviations of x that nodes and tables cover
_TABLE = 8192
_CONTROL = 1e-7
_FEW_BREAKS = 8  # so few are kinks; many only mark a scale, which the nodes find themselves


def is_gaussian(model: Chain) -> bool:
    """Whether no process noise passes through a curved f, so that y is Gaussian."""
    links = model.links
    straight = all(isinstance(f, Polynomial) and all(c == 0 for c in f.terms[2:]) for f in links.f)
    return straight or all(not noise.covariance.any() for noise in links.w)


class _System(NamedTuple):
    """One experiment as the kernels take it. Signals are (N, L)."""

    hidden_form: Form
    output_form: Form
    hidden: Bank
    output: Bank
    m: Array
    #: y without the offset and the response to everything that is not sampled; 0 if missing.
    r: Array
    #: The coefficients of f, (terms, L).
    c: Array
    #: Samples before the first x that is random.
    quiet: int
    #: For the last lanes, the map from their x back to that of lane 0; see `_with_controls`.
    controls: tuple[Callable[[Array], Array], ...] = ()


class HiddenChain(Hidden):
    """The input x of a chain's nonlinearity."""

    particles = 256

    def __init__(self, model: Chain, initial: str) -> None:
        links = model.links
        if len(links.f) != 1 or model.ny != 1:
            raise ValueError(
                "the likelihood methods take chains with one output and one signal through the "
                f"nonlinearity, not {model.ny} and {len(links.f)}; write the model as a "
                'StateSpace, or use method="auto"'
            )
        if not links.v or links.v[0].var == 0 or _late(links.v[0]):
            raise Degenerate("there is no measurement noise v, so no particle can match y")
        self.model, self.initial = model, initial
        self.f, self.w, self.v = links.f[0], links.w[0], links.v[0]
        self.H_w, self.H_v = self.w.H, self.v.H
        self.G2 = links.G2[0][0] if links.G2 else TF([1])
        self.filtered = _order(self.G2) > 0
        #: The filters of G1 whose start state is unknown, with their input channels.
        self.unknown = [
            (channel, G)
            for channel, G in enumerate(links.G1[0] if links.G1 and initial == "estimate" else ())
            if _order(G)
        ]
        denominators = {G.den_terms: G for G in (self.H_w, *(G for _, G in self.unknown))}
        self.factors = list(denominators.values())
        self.front, self.quiet = model.front(), model.with_links(w=(), v=())
        self._maps: dict[int, tuple[Array, Array]] = {}
        self._table: tuple[bytes, Array] = (b"", np.empty(0))

    def filter(
        self,
        thetas: Array,
        experiment: Experiment,
        samples: int,
        particles: int,
        rng: np.random.Generator,
    ) -> Array:
        lanes = thetas.shape[1]
        system = self._system(thetas, experiment)
        merge_from = self._merge_from(system, thetas)
        if merge_from and lanes > 1:
            system = _with_controls(self._system(thetas[:, [*range(lanes), 0, 0]], experiment))

        def run(length: int) -> Array:
            terms = kernel.run(length, particles, merge_from, DISCOUNT, int(rng.integers(2**63)))
            if terms is None:
                raise Degenerate("one sample leaves x too uncertain beside the measurement noise")
            return terms

        for widening in (1, 2, 4):
            kernel, jumps = self._kernel(system, widening * _REACH, merge_from < samples)
            first = run(samples)
            if not kernel.clipped:
                break
        else:
            raise Degenerate(f"some y needs w beyond {4 * _REACH:.0f} standard deviations")
        runs = np.tile(first, (RUNS if kernel.sampled else 1, 1, 1))
        # Once quadrature has taken over, the runs soon forget how their draws differed.
        random = min(kernel.sampled + 100, samples)
        for other in runs[1:]:
            other[:random] = run(random)
        constants = np.zeros_like(system.m)
        for precision in (system.hidden.precision, system.output.precision):
            constants += np.log(np.where(precision > 0, precision / (2 * np.pi), 1.0)) / 2
        constants[:, 1:] -= constants[:, :1]
        runs += constants[:samples]
        if runs.shape[2] > lanes and len(runs) > 1 and not jumps:
            noise = (runs - runs.mean(axis=0))[:, :random].reshape(-1, runs.shape[2])
            shares = np.linalg.lstsq(noise[:, lanes:], noise[:, 1:lanes], rcond=1e-6)[0]
            runs[..., 1:lanes] -= runs[..., lanes:] @ shares
        return runs[..., :lanes]

    def check_sampler(self) -> None:
        if self.filtered:
            raise ValueError(
                'method "cpf-saem" cannot fit a model with a filter after the nonlinearity: its '
                "state transition is singular, so the ancestor weights vanish. "
                'Use method="one-step-ml"'
            )

    def draw(
        self,
        thetas: Array,
        experiment: Experiment,
        reference: Array | None,
        particles: int,
        rng: np.random.Generator,
    ) -> tuple[Array, Array, Array]:
        system = self._system(thetas, experiment)
        m, r = system.m[:, 0].copy(), system.r[:, 0].copy()
        # Rounding the range outward lets one table serve while θ moves a little.
        reach = _REACH * system.hidden_form.deviation(len(m))
        unit = 2.0 ** math.floor(math.log2(reach / 2))
        low = unit * math.floor((m.min() - reach) / unit)
        high = unit * math.ceil((m.max() + reach) / unit)
        key = np.append(system.c[:, 0], [low, high]).tobytes()
        if key != self._table[0]:
            self._table = key, self._curves(np.linspace(low, high, _TABLE), system.c[:, :1])[:, 0]
        x = conditional_chain(
            system.hidden, system.output, m, r, self._table[1], low, high, reference,
            particles, int(rng.integers(2**63)),
        )  # fmt: skip
        z = self._curves(x, system.c)
        z[: system.quiet] = 0
        errors = (
            system.hidden.innovations(x[:, None] - system.m, z),
            system.output.innovations(system.r, z),
        )
        return x, np.vstack(errors), np.vstack([system.hidden.precision, system.output.precision])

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

    def _curves(self, x: Array, c: Array) -> Array:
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

    def _hidden_form(self, thetas: Array, experiment: Experiment) -> Form:
        """w, and the response of G1 to its unknown start, over their common denominator."""

        def expanded(G: TF) -> Array:
            others = (
                self._fraction(o, thetas)[1] for o in self.factors if o.den_terms != G.den_terms
            )
            return reduce(product, others, self._fraction(G, thetas)[0])

        den = reduce(product, (self._fraction(G, thetas)[1] for G in self.factors))
        g = expanded(self.H_w) * self._deviation(self.w, thetas)
        drives = [_delayed(expanded(G), G.delay) for _, G in self.unknown]
        states = max(map(len, drives), default=1)
        form = Form.of(den, g[:0], g, self.w.initial == "stationary", states)
        for (channel, _), drive in zip(self.unknown, drives, strict=True):
            u = experiment.u[:, channel]
            if f0 := self.model.links.f0:
                lanes = self._values(f0[channel], thetas).T
                u = np.column_stack([f0[channel].evaluate(u, c) for c in lanes])
            variance = np.broadcast_to(_START_VARIANCE * u.var(axis=0), thetas.shape[1])
            form = form.with_unknown_past(drive, variance, len(u))
        return form

    def _system(self, thetas: Array, experiment: Experiment) -> _System:
        N, y, delay = len(experiment), experiment.y, self.G2.delay
        m = self._mean(self.front, thetas, experiment)
        c = self._values(self.f, thetas)
        hidden = self._hidden_form(thetas, experiment)
        b, a = self._fraction(self.G2, thetas)
        C, D = self._fraction(self.H_v, thetas)
        drive = product(b, D)
        g = product(C, a) * self._deviation(self.v, thetas)
        unknown = self.filtered and self.initial != "zero"
        states = len(drive) + delay * unknown
        output = Form.of(product(a, D), drive, g, self.v.initial == "stationary", states)
        quiet = 0 if self.unknown else _late(self.w)
        if self.filtered:
            from scipy.signal import lfilter

            r, variance = y - self._mean(self.quiet, thetas, experiment), np.empty(m.shape[1])
            spread = np.sqrt(hidden.start[:, 0, 0])
            for lane in range(m.shape[1]):
                z, *sides = self.f.evaluate(
                    m[:, lane] + [[0], [-spread[lane]], [spread[lane]]], c[:, lane]
                )
                variance[lane] = np.mean((sides - z) ** 2)
                variance[lane] += _START_VARIANCE * z.var() * (self.initial == "estimate")
                z[:quiet] = 0
                # The noise-free output less this response from rest leaves the part not sampled.
                r[:, lane] += lfilter(_delayed(b, delay)[:, lane], a[:, lane], z)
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
        return _System(hidden, output, *banks, m, r, c, quiet)

    def _merge_from(self, system: _System, thetas: Array) -> int:
        """The sample from which the last x is the whole state, so that quadrature is exact."""
        if self.H_w.nb > 1 or self.H_w.na > 1 or _has_memory(system.output_form):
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

    def _kernel(self, system: _System, reach: float, merges: bool) -> tuple[MarginalFilter, bool]:
        """The filter on nodes that `reach` so many deviations of w, and whether f has a jump."""
        hidden, output, c = system.hidden_form, system.output_form, system.c
        m = system.m[min(system.quiet, len(system.m) - 1) :, 0]
        deviation, step = hidden.deviation(len(m)), 1 / hidden.sharpness(driven=False)
        low, high = m.min() - reach * deviation, m.max() + reach * deviation
        sharpness, seen = output.sharpness(driven=True), system.output.precision[:, 0] > 0

        def f(x: Array) -> Array:
            return self._curves(x, c[:, :1]).T

        # Values of f that no sample can have need no resolution, which matters if f grows fast.
        if _order(self.G2) == self.G2.delay and output.b[0, 0] and seen.any():
            levels = system.r[seen, 0] / output.b[0, 0]
            margin = reach * output.deviation(len(m)) / abs(output.b[0, 0])
            least, most = levels.min() - margin, levels.max() + margin
        else:
            spread = reach / 2 * hidden.deviation(len(m), start=False)
            levels = f(np.linspace(m.min() - spread, m.max() + spread, 256))
            least, most = levels.min() - np.ptp(levels), levels.max() + np.ptp(levels)
        kinks = self.f.breaks(c[:, 0], low, high)
        kinks = np.unique(kinks[: 0 if self.f.smooth or len(kinks) > _FEW_BREAKS else None])
        order, cut = (6, 18.0) if merges else (4, 12.0)
        rules = [nodes(lambda x: sharpness * f(x).clip(least, most), low, high, kinks, step, order)]
        if not seen.all() and not _has_memory(output):
            rules.append(nodes(lambda x: 0 * x[None], low, high, kinks[:0], step, order))
        x, log_weights = (np.concatenate([*parts, [0.0]]) for parts in zip(*rules, strict=True))
        values = np.vstack([self._curves(x[:-1], c), np.zeros(c.shape[1])])
        for lane, back in enumerate(system.controls, c.shape[1] - len(system.controls)):
            values[:-1, lane] = f(back(x[:-1]))
        kernel = MarginalFilter(
            system.hidden, system.output, system.m, system.r,
            x, log_weights, values, len(rules[0][0]), cut,
        )  # fmt: skip
        return kernel, log_weights[:-1].min() < math.log(FINEST * step)


def _with_controls(system: _System) -> _System:
    """With the last two lanes made the same model for a shifted and for a stretched x.

    Their scores are zero but for Monte Carlo noise. Most noise in the other scores comes from
    holding x fixed while f or m moves, and is the same noise, so it can be regressed out.
    """
    m, form = system.m, system.hidden_form
    centre, shift = m[:, 0].mean(), _CONTROL * float(np.abs(form.g[:, 0]).max())
    m[:, -2] += shift
    m[:, -1] += _CONTROL * (m[:, -1] - centre)
    form.g[:, -1] *= 1 + _CONTROL
    form.start[-1] *= (1 + _CONTROL) ** 2
    return system._replace(
        hidden=form.bank(np.ones(len(m), bool), system.quiet),
        controls=(lambda x: x - shift, lambda x: centre + (x - centre) / (1 + _CONTROL)),
    )


def _order(G: TF) -> int:
    return max(G.na, G.delay + G.nb - 1)


def _late(noise: Noise) -> int:
    """The number of samples before a noise that starts at rest has any effect."""
    return noise.H.delay if noise.initial == "zero" else 0


def _has_memory(form: Form) -> bool:
    return len(form.a) > 1 or bool(form.a.any())


def _delayed(rows: Array, delay: int) -> Array:
    return np.concatenate([np.zeros((delay, rows.shape[1])), rows])

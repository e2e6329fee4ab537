"""The likelihood of a chain, and draws of the signal that enters its nonlinearity."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from lpem._core.particles.filters import MarginalFilter, conditional_chain
from lpem.blocks.nonlinear import Polynomial
from lpem.data.signals import Array, Experiment
from lpem.models.chain.likelihood.banks import log_scales
from lpem.models.chain.likelihood.lookahead import Surrogate
from lpem.models.chain.likelihood.systems import System, Systems, late, order
from lpem.models.likelihood.hidden import DISCOUNT, RUNS, Degenerate, Hidden
from lpem.models.likelihood.nodes import FINEST, nodes

if TYPE_CHECKING:
    from lpem.models.chain.model import Chain

_REACH = 7.0  # standard deviations of x that nodes and tables cover
_TABLE = 8192
_FEW_BREAKS = 8  # so few are kinks; many only mark a scale, which the nodes find themselves
#: Scores look ahead if all samples tell this many times more of f(x) than its own does. Below that
#: they are steady without, and then give the information more precisely.
_WORTH = 16.0


def is_gaussian(model: Chain) -> bool:
    """Whether no process noise passes through a curved f, so that y is Gaussian."""
    links = model.links
    straight = all(isinstance(f, Polynomial) and all(c == 0 for c in f.terms[2:]) for f in links.f)
    return straight or all(not noise.covariance.any() for noise in links.w)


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
        if not links.v or links.v[0].var == 0 or late(links.v[0]):
            raise Degenerate("there is no measurement noise v, so no particle can match y")
        self.systems = Systems(model, initial)
        self._table: tuple[bytes, Array] = (b"", np.empty(0))
        self._decided = False

    def filter(
        self,
        thetas: Array,
        experiment: Experiment,
        samples: int,
        particles: int,
        rng: np.random.Generator,
    ) -> Array:
        lanes = thetas.shape[1]
        system = self.systems.at(thetas, experiment)
        merge_from = self.systems.merge_from(system, thetas)
        if merge_from and lanes > 1:
            system = self.systems.at(thetas[:, [*range(lanes), 0, 0]], experiment).with_controls()
        surrogate, wanted = self._surrogate(system), samples
        samples = max(samples - system.skipped, 1)

        def run(length: int) -> Array:
            terms = kernel.run(length, particles, merge_from, DISCOUNT, int(rng.integers(2**63)))
            if terms is None:
                raise Degenerate("one sample leaves x too uncertain beside the measurement noise")
            return terms

        for widening in (1, 2, 4):
            kernel, jumps = self._kernel(system, surrogate, widening * _REACH, merge_from < samples)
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
        constants = log_scales(system.hidden)
        constants += log_scales(system.output) if surrogate is None else surrogate.terms
        constants[:, 1:] -= constants[:, :1]
        runs += constants[:samples]
        if runs.shape[2] > lanes and len(runs) > 1 and not jumps:
            noise = (runs - runs.mean(axis=0))[:, :random].reshape(-1, runs.shape[2])
            shares = np.linalg.lstsq(noise[:, lanes:], noise[:, 1:lanes], rcond=1e-6)[0]
            runs[..., 1:lanes] -= runs[..., lanes:] @ shares
        return np.pad(runs[..., :lanes], ((0, 0), (wanted - samples, 0), (0, 0)))

    def check_sampler(self) -> None:
        if self.systems.filtered:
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
        system = self.systems.at(thetas, experiment)
        m, r = system.m[:, 0].copy(), system.r[:, 0].copy()
        # Rounding the range outward lets one table serve while θ moves a little.
        reach = _REACH * system.hidden_form.deviation(len(m))
        unit = 2.0 ** math.floor(math.log2(reach / 2))
        low = unit * math.floor((m.min() - reach) / unit)
        high = unit * math.ceil((m.max() + reach) / unit)
        key = np.append(system.c[:, 0], [low, high]).tobytes()
        if key != self._table[0]:
            self._table = (
                key,
                self.systems.curves(np.linspace(low, high, _TABLE), system.c[:, :1])[:, 0],
            )
        x = conditional_chain(
            system.hidden, system.output, m, r, self._table[1], low, high, reference,
            particles, int(rng.integers(2**63)),
        )  # fmt: skip
        z = self.systems.curves(x, system.c)
        z[: system.quiet] = 0
        errors = (
            system.hidden.innovations(x[:, None] - system.m, z),
            system.output.innovations(system.r, z),
        )
        return x, np.vstack(errors), np.vstack([system.hidden.precision, system.output.precision])

    def _surrogate(self, system: System) -> Surrogate | None:
        """What to look ahead by, if that is worth while. The first scores decide for all."""
        if order(self.systems.G2) == self.systems.G2.delay:
            return None
        scores = system.m.shape[1] > 1
        if scores and self._decided and not self.correlated:
            return None
        surrogate = Surrogate.of(system, lambda x: self.systems.curves(x, system.c[:, :1]))
        if scores and not self._decided:
            self.correlated, self._decided = surrogate.gain > _WORTH, True
        return surrogate if self.correlated or not scores else None

    def _kernel(
        self, system: System, surrogate: Surrogate | None, reach: float, merges: bool
    ) -> tuple[MarginalFilter, bool]:
        """The filter on nodes that `reach` so many deviations of w, and whether f has a jump."""
        hidden, output, c, G2 = system.hidden_form, system.output_form, system.c, self.systems.G2
        m = system.m[min(system.quiet, len(system.m) - 1) :, 0]
        deviation, step = hidden.deviation(len(m)), 1 / hidden.sharpness(driven=False)
        low, high = m.min() - reach * deviation, m.max() + reach * deviation
        sharpness, seen = output.sharpness(driven=True), system.output.precision[:, 0] > 0

        def f(x: Array) -> Array:
            return self.systems.curves(x, c[:, :1]).T

        # Values of f that no sample can have need no resolution, which matters if f grows fast.
        if order(G2) == G2.delay and output.b[0, 0] and seen.any():
            levels = system.r[seen, 0] / output.b[0, 0]
            margin = reach * output.deviation(len(m)) / abs(output.b[0, 0])
            least, most = levels.min() - margin, levels.max() + margin
        else:
            spread = reach / 2 * hidden.deviation(len(m), start=False)
            levels = f(np.linspace(m.min() - spread, m.max() + spread, 256))
            least, most = levels.min() - np.ptp(levels), levels.max() + np.ptp(levels)
        kinks = self.systems.f.breaks(c[:, 0], low, high)
        kinks = np.unique(kinks[: 0 if self.systems.f.smooth or len(kinks) > _FEW_BREAKS else None])
        points, cut = (6, 18.0) if merges else (4, 12.0)
        rules = [
            nodes(lambda x: sharpness * f(x).clip(least, most), low, high, kinks, step, points)
        ]
        if not seen.all() and not output.has_memory:
            rules.append(nodes(lambda x: 0 * x[None], low, high, kinks[:0], step, points))
        x, log_weights = (np.concatenate([*parts, [0.0]]) for parts in zip(*rules, strict=True))
        values = np.vstack([self.systems.curves(x[:-1], c), np.zeros(c.shape[1])])
        for lane, back in enumerate(system.controls, c.shape[1] - len(system.controls)):
            values[:-1, lane] = f(back(x[:-1]))
        kernel = MarginalFilter(
            system.hidden, system.output, system.m, system.r,
            x, log_weights, values, len(rules[0][0]), cut, surrogate and surrogate.ahead,
        )  # fmt: skip
        return kernel, log_weights[:-1].min() < math.log(FINEST * step)

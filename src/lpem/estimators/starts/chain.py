"""Start values for the mean of a nonlinear chain. See docs/start-values.md."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from lpem._core.poles import settling_time
from lpem.blocks.nonlinear import Spline
from lpem.blocks.param import Param, has_param
from lpem.blocks.tf import TF
from lpem.estimators.excerpts import excerpt
from lpem.estimators.starts.noise import with_plain_process_noise
from lpem.estimators.starts.race import TIE, Entrant, Race
from lpem.estimators.starts.shapes import Filter, is_stable, is_unknown
from lpem.estimators.starts.sketches import FIELD, Sketch, alike
from lpem.estimators.starts.surrogate import Surrogate
from lpem.estimators.starts.transfer import assigned, transferred
from lpem.models import centring, gauge
from lpem.models.chain import Chain
from lpem.models.point import Infeasible
from lpem.signals import Array, Data

_SEARCH_SAMPLES = 8192
_FINAL_SAMPLES = 2**17
_FINALISTS = 3
_RESPLITS = 3


def chain_start(model: Chain, data: Data, initial: str) -> tuple[Chain, list[Array] | None]:
    """The model with a value for every parameter of the mean, and start states if they matter."""
    model = _without_unstable_guesses(model)
    links = model.links
    blocks = [*links.f0, *links.f, *(G for row in (*links.G1, *links.G2) for G in row)]
    if not any(is_unknown(c) for block in blocks for c in block.terms) and not any(
        isinstance(block, Spline) and block.knots is None for block in blocks
    ):
        return _finished(model, data, initial), None
    centred, shifted, restore = centring.centred(model, data, initial)
    assert isinstance(centred, Chain)
    with np.errstate(all="ignore"):  # a poor sketch may overflow, and then loses
        found, starts = _searched(centred, shifted, initial)
        best = restore(found)
        assert isinstance(best, Chain)
        if starts and len(starts[0]) and shifted is not data:
            starts = gauge.carried(starts, (found, shifted), (best, data))
    return best.valued({name: x for name, x in model.params.items() if x is not None}), starts


def _searched(model: Chain, data: Data, initial: str) -> tuple[Chain, list[Array] | None]:
    surrogate = Surrogate(model, *excerpt(data, _SEARCH_SAMPLES, initial))
    longer = data.observed > 2 * surrogate.data.observed
    if longer and model.links.G1 and surrogate.sketcher.linear_share < 0.8:  # noisy, maybe
        surrogate = Surrogate(model, *excerpt(data, 4 * _SEARCH_SAMPLES, initial))
    field = _field(surrogate)
    close = [one for one in field if one.cost <= 1.03 * field[0].cost + 5 * one.unit]
    fits = [(one.model, one.starts) for one in _distinct(surrogate, close)]
    fits += [(chain, []) for chain in surrogate.without_hidden_modes(fits[0][0])]
    part, mode = excerpt(data, _FINAL_SAMPLES, initial)
    if part.observed > 1.5 * surrogate.data.observed:
        fits += [(one, []) for one in surrogate.with_faint_modes_moved(fits[0][0], field[0].unit)]
    whole = surrogate.data.observed == data.observed and len(surrogate.data) == len(data)

    def finalist(chain: Chain, starts: list[Array]) -> tuple[Chain, list[Array] | None]:
        own = _finished(transferred(surrogate, chain, starts, data), part, mode)
        # Behind a slow filter, a search for the states from nothing may end in a saturation.
        if whole and starts and len(starts[0]) and initial == "estimate" and not model.links.f0:
            return own, gauge.carried(starts, (chain, surrogate.data), (own, data))
        return own, None

    finalists = [finalist(*fit) for fit in fits]
    if len(finalists) == 1:
        return finalists[0]
    final = Race()
    final.run(Entrant(one, part, mode, surrogate.weight, starts) for one, starts in finalists)
    return final.field[0].model, final.field[0].starts if part is data else None


def _field(surrogate: Surrogate) -> list[Entrant]:
    """Fits of the surrogate from as many sketches as it takes for a few to agree, best first."""
    sketcher, links, race = surrogate.sketcher, surrogate.model.links, Race()

    def entered(sketches: list[Sketch]) -> Iterator[Entrant]:
        for sketch in sketches:
            yield Entrant(surrogate.completed(sketch), *surrogate.track, surrogate.weight)

    # Two blocks of a kind can stand in for each other, and a faint linear part guides badly.
    twins = bool(links.G1 and (links.G2 or surrogate.bent_input))
    consensus = 2 + twins + 2 * (sketcher.linear_share < 0.5)
    sketches = sketcher.sketches()[:FIELD]
    race.run(entered(sketches), consensus)
    # The nonlinearity sharpens the winner's poles and zeros, so sharing them out anew can pay.
    for _ in range(_RESPLITS if sketcher.single_path else 0):
        winner = race.field[0]
        G1, G2 = (Filter.of(G[0][0]) for G in (winner.model.links.G1, winner.model.links.G2))
        race.run(entered(sketcher.resplit(G1, G2)[: FIELD // 2]), consensus + 1)
        if race.field[0].cost > winner.cost - TIE * winner.unit:
            break
    if not surrogate.remembers_its_start(race.field[0].model):
        return race.field
    chains = [one.model for one in _distinct(surrogate, race.field)]
    chains += map(surrogate.completed, sketches[:_FINALISTS])  # the transient may have misled those
    race = Race()
    race.run(Entrant(one, surrogate.data, surrogate.initial, surrogate.weight) for one in chains)
    return race.field


def _distinct(surrogate: Surrogate, field: list[Entrant]) -> list[Entrant]:
    """The first few of `field`, without those that feed f much as an earlier one does."""
    if len(field) < 2 or not surrogate.G1:
        return field[:1]
    chosen: list[tuple[Entrant, Array]] = []
    for one in field:
        x = gauge.inner_signal(one.model, surrogate.data, surrogate.initial)
        if len(chosen) < _FINALISTS and not any(alike(x, other) for _, other in chosen):
            chosen.append((one, x))
    return [one for one, _ in chosen]


def _finished(model: Chain, data: Data, initial: str) -> Chain:
    """With values for the process noise and the offset too."""
    model = with_plain_process_noise(model, data, initial)
    offset = model.links.offset
    if not any(map(is_unknown, offset)):
        return model
    trial = assigned(model, offset, np.zeros(len(offset)))
    try:
        point = trial.at(trial.parameters.values, initial)
    except Infeasible:
        return trial
    errors = []
    for experiment in data.experiments[:16]:
        part = experiment if initial == "periodic" else experiment.head(_SEARCH_SAMPLES)
        skipped = len(part) // 2 if initial == "estimate" else 0  # while the unknown start fades
        errors.append((part.y - point.mean(part).value)[skipped:])
    mean = np.ma.masked_invalid(np.vstack(errors)).mean(axis=0).filled(0.0)
    return assigned(model, offset, mean + [float(c) for c in trial.links.offset])


def _without_unstable_guesses(model: Chain) -> Chain:
    """With the guesses for its filters dropped, if one of them is unstable."""
    links = model.links
    filters = [G for row in (*links.G1, *links.G2) for G in row]
    unstable = [G for G in filters if _is_unstable_guess(G)]
    if not unstable:
        return model
    return model.valued({c.name: None for G in filters for c in G.terms if isinstance(c, Param)})


def _is_unstable_guess(G: TF) -> bool:
    if not has_param(G.den_terms) or any(map(is_unknown, G.den_terms)):
        return False
    return settling_time(G.den) < 0 and not is_stable(G.den)

"""A system, a record of it and the model to fit, all drawn from one seed.

Nothing here uses lpem to make data. Plants are sampled exactly in modal form, which stays accurate
at any sampling rate.
"""

from typing import NamedTuple

import numpy as np
from scipy.signal import butter, lfilter, sosfilt

import lpem
from lpem import TF, Noise

INPUTS = ("white", "step", "pulse", "binary", "multisine", "band-limited")
KINDS = ("linear",) * 5 + ("integrator", "closed loop") + ("block",) * 3
LONGEST = 120_000


class Record(NamedTuple):
    #: The classes that the record counts in.
    classes: list[str]
    model: object
    u: np.ndarray
    y: np.ndarray
    #: What the true system predicts: its mean, or one step ahead under feedback.
    best: np.ndarray
    #: The true values of parameters that no convention changes.
    truth: dict[str, float]


class Plant(NamedTuple):
    """Σ residue / (q − pole)."""

    poles: np.ndarray
    residues: np.ndarray

    def __call__(self, u):
        pairs = zip(self.poles, self.residues, strict=True)
        return sum(lfilter([0, r], [1, -p], u) for p, r in pairs).real

    def scaled(self, factor):
        return Plant(self.poles, self.residues * factor)

    def denominator(self, name):
        return {f"{name}.a{k}": a for k, a in enumerate(np.poly(self.poles).real[1:], 1)}


def random_plant(rng, order, tau, integrator=False):
    """Its slowest time constant is `tau` samples, and each mode shows in the step response."""
    rates, weights, speed = [], [], 1 / tau
    while len(rates) < order:
        weight = rng.uniform(0.4, 1) * (1 if not rates or rng.random() < 0.6 else -0.7)
        if order - len(rates) > 1 and rng.random() < 0.6:
            turn = min(speed * rng.uniform(1, 5), rng.uniform(1.5, 2.5))
            rates += [-speed + 1j * turn, -speed - 1j * turn]
            weights += [weight / 2] * 2
        else:
            rates.append(-speed)
            weights.append(weight)
        speed = min(speed * rng.uniform(2.5, 5), rng.uniform(0.8, 1.5) + speed)
    poles = np.exp(np.array(rates, dtype=complex))
    residues = np.array(weights) * (1 - poles)
    if integrator:
        poles, residues = np.append(poles, 1.0), np.append(residues, -0.5 / tau)
    return Plant(poles, residues)


def random_input(rng, kind, samples, tau, past):
    """`past` samples and then the record. Step and pulse tests have a quiet past."""
    total = past + samples
    if kind in ("step", "pulse"):
        u, at = np.zeros(total), past + int(rng.choice([3, samples // 20, samples // 4]))
        u[at : total if kind == "step" else at + int(tau * rng.uniform(1, 2))] = 1.0
        return u
    if kind == "binary":
        hold = max(int(tau * rng.uniform(0.1, 0.5)), 1)
        return np.repeat(rng.choice([-1.0, 1.0], total // hold + 1), hold)[:total]
    top = min(rng.uniform(30, 60) / tau, 2.8)
    if kind == "multisine":
        lines = np.geomspace(0.3 / tau, top, 24)
        u = sum(np.sin(w * np.arange(total) + rng.uniform(0, 7)) for w in lines)
    else:
        u = rng.standard_normal(total)
        u = u if kind == "white" else sosfilt(butter(4, top / np.pi, output="sos"), u)
    return u / u.std()


def coloured(rng, samples, pole):
    """AR(1) noise of unit variance."""
    return lfilter([np.sqrt(1 - pole**2)], [1, -pole], rng.standard_normal(samples + 200))[200:]


def sampling(tau):
    return "τ 3 to 30" if tau < 30 else "τ 30 to 300" if tau < 300 else "τ 300 to 10,000"


def experiment(rng, slowest, inputs=INPUTS):
    """The time constant, the input with its past, the length of that past, and their classes."""
    tau, kind = float(np.exp(rng.uniform(np.log(3), np.log(slowest)))), str(rng.choice(inputs))
    samples = int(np.clip(tau * rng.uniform(12, 80), 500, LONGEST))
    past, resting = int(8 * tau), kind in ("step", "pulse") or rng.random() < 0.4
    u = random_input(rng, kind, samples, tau, past)
    if resting:
        u[:past] = 0
    return tau, u, past, [kind, sampling(tau), "from rest" if resting else "mid-run"]


def linear(rng, integrator):
    tau, u, past, classes = experiment(rng, 10_000)
    order = int(rng.integers(1, 3 if integrator or classes[0] in ("step", "pulse") else 5))
    plant = random_plant(rng, order, tau, integrator)
    mean, n = plant(u)[past:], len(plant.poles)
    size = rng.choice([0.01, 0.03, 0.1]) * (mean.std() if not integrator else u.std())
    noise = str(rng.choice(["white", "white", "modelled", "wrong noise model"]))
    y = mean + size * coloured(rng, len(mean), 0 if noise == "white" else rng.uniform(0.5, 0.9))
    model = lpem.bj(n, 0, 1, n) if noise == "modelled" else lpem.oe(n, n)
    if noise == "white" and rng.random() < 0.25:
        model = lpem.armax(n, n, n)
    classes += ["integrator" if integrator else "linear"] + [noise] * noise.startswith("wrong")
    return Record(classes, model, u[past:], y, mean, plant.denominator("G"))


def closed_loop(rng):
    """A first-order plant, unstable in half the draws, under proportional feedback."""
    unstable, c = rng.random() < 0.5, rng.choice([0, rng.uniform(-0.6, 0.6)])
    pole, b = rng.uniform(1.01, 1.3) if unstable else rng.uniform(0.6, 0.99), rng.uniform(0.1, 1)
    gain, samples = (pole - rng.uniform(0.2, 0.7)) / b, int(rng.integers(600, 4000))
    reference = random_input(rng, "binary", samples, 40, 100)
    e, loop = 0.05 * rng.standard_normal(len(reference)), [1, b * gain - pole]
    y = lfilter([0, b], loop, reference) + lfilter([1, c], loop, e)
    u = reference - gain * y
    model = lpem.armax(1, 1, 1) if c else lpem.arx(1, 1)
    classes = ["closed loop"] + ["unstable plant"] * bool(unstable)
    return Record(classes, model, u[100:], y[100:], (y - e)[100:], {"G.a1": -pole, "G.b1": b})


def random_curve(rng):
    """A function for inputs of unit spread, and a block that can follow it."""
    k, low, high = rng.uniform(1, 3), -rng.uniform(0.4, 1.2), rng.uniform(0.4, 1.2)
    square, cube = rng.uniform(-0.4, 0.4), rng.uniform(0.05, 0.2)
    return [
        (lambda x: np.tanh(k / 2 * (x - square)), lpem.Sigmoid()),
        (lambda x: x + square * x**2 + cube * x**3, lpem.Polynomial.free(3)),
        (lambda x: np.clip(x, low, high), lpem.Saturation()),
        (lambda x: x - np.clip(x, low / 2, high / 2), lpem.DeadZone()),
    ][rng.integers(4)]


def block(rng):
    structure = str(
        rng.choice(["Wiener", "Hammerstein", "Wiener-Hammerstein", "Hammerstein-Wiener"])
    )
    # A static curve on the input shows only if the input takes many levels.
    inputs = INPUTS[:1] + INPUTS[4 if structure.startswith("H") else 3 :]
    tau, u, past, classes = experiment(rng, 300, inputs)
    (f, free), (f0, free0), w = random_curve(rng), random_curve(rng), None
    orders = rng.integers(1, 3, 2)
    G1, G2 = (random_plant(rng, n, t) for n, t in zip(orders, (tau, tau / 1.7), strict=True))
    H1, H2 = (TF.free(n, n, 1) for n in orders)
    z = f0(u) - f0(0.0) if structure.startswith("H") else u
    x = G1.scaled(1 / G1(z).std())(z)
    if structure == "Hammerstein":
        model, truth, mean, y = lpem.Hammerstein(free0, H1), G1.denominator("G"), x, x
    else:
        sigma, pole = rng.choice([0, 0.15, 0.3]), rng.choice([0, 0.7])
        wrong = bool(sigma and pole and rng.random() < 0.4)
        w = Noise.free(nd=int(bool(pole) and not wrong)) if sigma else None
        nodes = np.linspace(-6, 6, 121)
        weights = np.exp(-(nodes**2) / 2) / np.exp(-(nodes**2) / 2).sum()
        mean = sum(
            weight * f(x + sigma * node) for node, weight in zip(nodes, weights, strict=True)
        )
        y, truth = f(x + sigma * coloured(rng, len(x), pole)), G1.denominator("G")
        classes += ["wrong noise model"] * wrong + ["process noise"] * bool(sigma)
        if structure == "Wiener":
            model = lpem.Wiener(H1, free, w=w)
        elif structure == "Hammerstein-Wiener":
            model = lpem.HammersteinWiener(free0, H1, free, w=w)
        else:
            model = lpem.WienerHammerstein(H1, free, H2, w=w)
            mean, y = G2(mean - f(0.0)), G2(y - f(0.0))
            truth = G1.denominator("G1") | G2.denominator("G2")
    y = y + rng.choice([0.01, 0.03, 0.1]) * mean[past:].std() * rng.standard_normal(len(y))
    return Record([*classes, structure], model, u[past:], y[past:], mean[past:], truth)


def draw(seed):
    """The record of this seed."""
    rng = np.random.default_rng([seed, 11])
    kind = KINDS[seed % len(KINDS)]
    if kind == "block":
        record = block(rng)
    else:
        record = closed_loop(rng) if kind == "closed loop" else linear(rng, kind == "integrator")
    if rng.random() < 0.3:
        level, offset = 10 ** rng.uniform(1, 3, 2)
        moved = {"u": record.u + level, "y": record.y + offset, "best": record.best + offset}
        record = record._replace(classes=[*record.classes, "operating point"], **moved)
    return record

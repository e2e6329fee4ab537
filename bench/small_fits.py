"""The time of default fits of 500 and 5000 samples with their standard errors.

    python bench/small_fits.py

It calls only the public interface, so any release can run it. A cell is the least of five CPU times
in ms, averaged over four records.
"""

import time

import numpy as np

import lpem
from lpem import TF, Noise, Param, Polynomial, Sigmoid

G1, G2 = TF([0, 0.3, 0.2], [1, -1.1, 0.5]), TF([0.5, 0.2], [1, -0.6])
F1, F2 = TF.free(2, 2, 1), TF.free(2, 1)
CURVE, CUBIC, LINE = Sigmoid(2, 3, 0), Polynomial([0, 1, 0.3, 0.1]), Polynomial([0, 1])
W, V = Noise(0.1, TF([1], [1, -0.6])), Noise(0.01)
LAG = TF([0, 1], [1, -Param("theta", 0.5, bounds=(0, 1))])
SQUARE = lpem.Wiener(LAG, Polynomial([0, 0, 1]), w=Noise(1.0, LAG), v=Noise(0.1), offset=0)
FREE_W = Noise.free(nd=1)


def linear(num, den):
    return lpem.Hammerstein(LINE, G1, v=Noise(0.01, TF(num, den)))


#: The system and the model.
CASES = {
    "ARX": (linear([1], G1.den), lpem.arx(2, 2)),
    "OE": (linear([1], [1]), lpem.oe(2, 2)),
    "ARMAX": (linear([1, 0.5, 0.2], G1.den), lpem.armax(2, 2, 2)),
    "BJ": (linear([1, 0.5], [1, -0.8]), lpem.bj(2, 1, 1, 2)),
    "square law": (SQUARE.with_params(theta=0.7), SQUARE),
    "Hammerstein": (lpem.Hammerstein(CUBIC, G1, v=V), lpem.Hammerstein(Polynomial.free(3), F1)),
    "Wiener": (lpem.Wiener(G1, CURVE, w=W, v=V), lpem.Wiener(F1, Sigmoid(), w=FREE_W)),
    "Hammerstein-Wiener": (
        lpem.HammersteinWiener(CUBIC, G1, CURVE, w=W, v=V),
        lpem.HammersteinWiener(Polynomial.free(3), F1, Sigmoid(), w=FREE_W),
    ),
    "Wiener-Hammerstein": (
        lpem.WienerHammerstein(G1, CURVE, G2, w=W, v=V),
        lpem.WienerHammerstein(F1, Sigmoid(), F2, w=FREE_W),
    ),
}


def milliseconds(system, model, samples, seed):
    u = np.random.default_rng(seed).standard_normal(samples + 100)
    u, y, times = u[100:], system.simulate(u, rng=seed)[100:], []
    for _ in range(5):
        begun = time.process_time()
        assert lpem.fit(model, u, y).stderr
        times.append(time.process_time() - begun)
    return 1e3 * min(times)


if __name__ == "__main__":
    print("| model | N = 500 | N = 5000 |\n|---|--:|--:|")
    for name, pair in CASES.items():
        cells = (np.mean([milliseconds(*pair, n, seed) for seed in range(4)]) for n in (500, 5000))
        print(f"| {name} | {' | '.join(f'{x:.3g}' for x in cells)} |")

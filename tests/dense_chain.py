"""The slow, obvious twin of the chain kernels: Toeplitz matrices and plain quadrature."""

import numpy as np
from scipy import linalg, signal

import lpem
from lpem import TF, Noise


def toeplitz(tf, n):
    return np.tril(linalg.toeplitz(signal.lfilter(tf.num, tf.den, np.eye(1, n)[0])))


def operator(matrix, n):
    """A matrix of filters, acting on signals stacked channel by channel."""
    return np.block([[toeplitz(tf, n) for tf in row] for row in matrix])


def noise_covariance(noises, n, lead, burn=400):
    """Over `lead` samples before the record and its `n`, channel by channel."""
    blocks = []
    for noise in noises:
        total = burn + lead + n
        running = np.arange(total) >= (0 if noise.initial == "stationary" else burn + lead)
        maps = [toeplitz(h, total)[burn:] * running for h in noise.filters]
        cov = noise.covariance
        blocks.append(
            np.block(
                [[cov[i, j] * a @ b.T for j, b in enumerate(maps)] for i, a in enumerate(maps)]
            )
        )
    return linalg.block_diag(*blocks)


def gauss_rule(nodes):
    """Gauss-Hermite for a few nodes, which is exact for polynomials; else a fine grid."""
    if nodes < 20:
        z, weights = np.polynomial.hermite_e.hermegauss(nodes)
    else:
        z = np.linspace(-7, 7, nodes)
        weights = np.exp(-z * z / 2)
    return z, weights / weights.sum()


def moments(model, u, initial="zero", lead=0, nodes=6):
    """μ (N, ny) and Σ, stacked time by time. The input runs on for `lead` earlier samples."""
    links, u = model.links, np.reshape(u, (len(u), -1))
    n, total, ny = len(u), len(u) + lead, model.ny
    x = np.pad(u, ((lead, 0), (0, 0)), "wrap" if initial == "periodic" else "edge").T
    x = np.array([f(row) for f, row in zip(links.f0, x, strict=True)]) if links.f0 else x
    if links.G1:
        x = (operator(links.G1, total) @ x.ravel()).reshape(-1, total)
        if initial == "estimate":
            x[:, :lead] = x[:, lead : lead + 1]
    mean, cov = x.ravel(), np.zeros((x.size, x.size))
    if links.f:

        def f(x):
            parts = np.split(x, len(links.f))
            return np.concatenate([g(part) for g, part in zip(links.f, parts, strict=True)])

        r = noise_covariance(links.w, n, lead) if links.w else cov
        m, sigma, (z, weights) = mean, np.sqrt(np.diag(r)), gauss_rule(nodes)
        first = f(m[:, None] + sigma[:, None] * z)
        mean = first @ weights
        slope = r / np.where(sigma > 0, sigma, 1)  # of xᵢ on the standardised xⱼ
        rest = np.sqrt(np.maximum(sigma[:, None] ** 2 - slope**2, 0))
        for a, weight in enumerate(weights):
            given = f((m[:, None] + slope * z[a])[..., None] + rest[..., None] * z) @ weights
            cov = cov + weight * (given - mean[:, None]) * (first[:, a] - mean)
    if links.G2:
        G2 = operator(links.G2, total)
        mean, cov = G2 @ mean, G2 @ cov @ G2.T
    if links.v:
        cov = cov + noise_covariance(links.v, n, lead)
    order = (np.arange(lead, total)[:, None] + total * np.arange(ny)).ravel()
    return mean[order].reshape(n, ny) + model.offset, cov[np.ix_(order, order)]


def conditional(sigma, residual, target, given):
    """Mean and covariance of the entries `target` of a zero-mean vector, from those `given`."""
    given = [i for i in given if not np.isnan(residual[i])]
    gain = np.linalg.solve(sigma[np.ix_(given, given)], sigma[np.ix_(given, target)]).T
    return gain @ residual[given], sigma[np.ix_(target, target)] - gain @ sigma[
        np.ix_(given, target)
    ]


def predictions(mean, sigma, y, steps=1):
    """ŷ (N, ny) and the covariance of its error (N, ny, ny)."""
    n, ny = mean.shape
    residual = (np.reshape(y, (n, ny)) - mean).ravel()
    parts = [
        conditional(sigma, residual, range(t * ny, (t + 1) * ny), range((t + 1 - steps) * ny))
        for t in range(n)
    ]
    return mean + np.array([p[0] for p in parts]), np.array([p[1] for p in parts])


def random_tf(rng, order, radius=0.8, delay=0, repeated=False):
    poles = list(np.full(order, rng.uniform(-radius, radius))) if repeated else []
    while len(poles) < order:
        pole = rng.uniform(0.1, radius) * np.exp(1j * rng.uniform(0, np.pi))
        poles += [pole, pole.conjugate()] if order - len(poles) > 1 else [pole.real]
    den = np.atleast_1d(np.real(np.poly(poles)))
    num = np.r_[1, 0.5 * rng.standard_normal(rng.integers(order + 1))]
    num = num / np.linalg.norm(signal.lfilter(num, den, np.eye(1, 300)[0]))
    return TF(np.r_[np.zeros(delay), num], den)


def random_noise(rng, order, var, repeated=False):
    initial = str(rng.choice(["stationary", "zero"]))
    return Noise(var, random_tf(rng, order, repeated=repeated), initial)


def all_free(model):
    """The same chain with a parameter for every coefficient."""
    count = iter(range(10**6))

    def free(item):
        if isinstance(item, tuple):
            return tuple(map(free, item))
        if isinstance(item, float | lpem.Param):
            return lpem.Param(f"p{next(count)}", float(np.nan_to_num(float(item))))
        return item.with_terms(free(item.terms))

    return model.with_links(**{name: free(link) for name, link in model.links._asdict().items()})

"""The models of NIST's nonlinear regression problems, as functions fn(x, p)."""

import numpy as np
from numpy import arctan, cos, exp, pi, sin

from lpem import datasets


def _rational(x, *b):
    n = len(b) // 2 + 1
    return np.polyval(b[:n][::-1], x) / np.polyval([*b[n:][::-1], 1], x)


def _gauss(x, a, b, c, d, e, f, g, h):
    return a * exp(-b * x) + c * exp(-(((x - d) / e) ** 2)) + f * exp(-(((x - g) / h) ** 2))


def _enso(x, a, b, c, d, e, f, g, h, i):
    cycles = ((12, b, c), (d, e, f), (g, h, i))
    return a + sum(p * cos(2 * pi * x / t) + q * sin(2 * pi * x / t) for t, p, q in cycles)


MODELS = {
    "Bennett5": lambda x, a, b, c: a * (b + x) ** (-1 / c),
    "BoxBOD": lambda x, a, b: a * (1 - exp(-b * x)),
    "Chwirut": lambda x, a, b, c: exp(-a * x) / (b + c * x),
    "DanWood": lambda x, a, b: a * x**b,
    "ENSO": _enso,
    "Eckerle4": lambda x, a, b, c: a / b * exp(-0.5 * ((x - c) / b) ** 2),
    "Gauss": _gauss,
    "Hahn1": _rational,
    "Kirby2": _rational,
    "Lanczos": lambda x, a, b, c, d, e, f: a * exp(-b * x) + c * exp(-d * x) + e * exp(-f * x),
    "MGH09": lambda x, a, b, c, d: a * (x**2 + x * b) / (x**2 + x * c + d),
    "MGH10": lambda x, a, b, c: a * exp(b / (x + c)),
    "MGH17": lambda x, a, b, c, d, e: a + b * exp(-x * d) + c * exp(-x * e),
    "Misra1a": lambda x, a, b: a * (1 - exp(-b * x)),
    "Misra1b": lambda x, a, b: a * (1 - (1 + b * x / 2) ** -2),
    "Misra1c": lambda x, a, b: a * (1 - (1 + 2 * b * x) ** -0.5),
    "Misra1d": lambda x, a, b: a * b * x / (1 + b * x),
    "Nelson": lambda x, a, b, c: a - b * x[:, 0] * exp(-c * x[:, 1]),
    "Rat42": lambda x, a, b, c: a / (1 + exp(b - c * x)),
    "Rat43": lambda x, a, b, c, d: a / (1 + exp(b - c * x)) ** (1 / d),
    "Roszman1": lambda x, a, b, c, d: a - b * x - arctan(c / (x - d)) / pi,
    "Thurber": _rational,
}


def load(folder, name):
    """The problem, its fn(x, p), and the y that fn is fitted to."""
    problem, model = datasets.nist(folder, name), MODELS.get(name) or MODELS[name[:-1]]
    y = np.log(problem.y) if name == "Nelson" else problem.y
    return problem, lambda x, p: model(x, *p.values()), y

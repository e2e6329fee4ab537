"""Public benchmark records, read as published from a folder of the user's.

lpem ships and downloads no data. Get the files from nonlinearbenchmark.org, DaISy or NIST, and
name the folder that holds them, or its parent:

==================== ==============================================================
subfolder            files
==================== ==============================================================
``wh_process_noise`` ``WH_EstimationExample.csv``, ``WH_TestDataset.mat`` or ``.csv``
``wh2009``           ``WienerHammerBenchMark.mat`` or ``wh2009.npz``
``cascaded_tanks``   ``dataBenchmark.mat`` or ``.csv``
``daisy``            ``dryer.dat``, ``exchanger.dat``, ``glassfurnace.dat``
``gas_furnace``      ``gas-furnace.csv``
``nist_strd``        ``Misra1a.dat`` and the other 26 problems
==================== ==============================================================

Examples
--------
>>> benchmark = wh_process_noise("data")  # doctest: +SKIP
>>> us, ys = benchmark.estimation  # doctest: +SKIP
>>> u, y = benchmark.test["multisine"]  # doctest: +SKIP
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lpem.data.signals import Array, check_choice

Folder: TypeAlias = str | PathLike[str]

#: The nonlinear regression problems of NIST's Statistical Reference Datasets, easiest first.
NIST_PROBLEMS = (
    *("Misra1a", "Chwirut2", "Chwirut1", "Lanczos3", "Gauss1", "Gauss2", "DanWood", "Misra1b"),
    *("Kirby2", "Hahn1", "Nelson", "MGH17", "Lanczos1", "Lanczos2", "Gauss3", "Misra1c"),
    *("Misra1d", "Roszman1", "ENSO"),
    *("MGH09", "Thurber", "BoxBOD", "Rat42", "MGH10", "Eckerle4", "Rat43", "Bennett5"),
)
_DAISY_COLUMNS: dict[str, tuple[Any, Any]] = {
    "dryer": (0, 1),
    "exchanger": (1, 2),
    "glassfurnace": (slice(1, 4), slice(4, 10)),
}


class Record(NamedTuple):
    """Input and output as `fit` takes them: arrays, or lists of them for several experiments."""

    u: Any
    y: Any


@dataclass(frozen=True, eq=False)
class Benchmark:
    """A record to fit, and named records that are only for the final score."""

    estimation: Record
    test: dict[str, Record]
    #: In seconds.
    sample_time: float
    #: How many first samples of a test record the benchmark's rule leaves out of the score.
    skip: int = 0


@dataclass(frozen=True, eq=False)
class NistProblem:
    """A regression problem with its certified solution. Parameters are named b1, b2, ..."""

    name: str
    #: The model as NIST prints it. Nelson's is for log y, while `y` is as published.
    equation: str
    x: Array
    y: Array
    #: The far start and the near one.
    starts: tuple[dict[str, float], dict[str, float]]
    certified: dict[str, float]
    stderr: dict[str, float]
    residual_sum_of_squares: float


def wh_process_noise(folder: Folder) -> Benchmark:
    """The Wiener-Hammerstein benchmark with process noise (M. Schoukens and J.-P. Noël).

    Ten experiments of two steady-state periods each. The tests "multisine" and "sweep" are also
    periodic, and were measured without process noise. doi:10.4121/12952124.
    """
    table = _csv(_find(folder, "wh_process_noise", "WH_EstimationExample.csv"), range(10, 30))
    path = _find(folder, "wh_process_noise", "WH_TestDataset.mat", "WH_TestDataset.csv")
    if path.suffix == ".mat":
        measured = _mat(path)["dataMeas"]
        u, y = measured["u"].T.copy(), measured["y"].T.copy()
    else:
        u, y = np.split(_csv(path, range(2, 6)), 2)
    tests = {"multisine": Record(u[0], y[0]), "sweep": Record(u[1], y[1])}
    return Benchmark(Record(list(table[:10]), list(table[10:])), tests, 1 / 78125)


def wh2009(folder: Folder) -> Benchmark:
    """The Wiener-Hammerstein benchmark of SYSID 2009 (J. Schoukens, Suykens and Ljung).

    The one test record is named "test". The silence at both ends of the file is left out.
    """
    path = _find(folder, "wh2009", "wh2009.npz", "WienerHammerBenchMark.mat")
    if path.suffix == ".mat":
        variables = _mat(path)
        u, y = variables["uBenchMark"], variables["yBenchMark"]
    else:
        with np.load(path) as variables:
            u, y = variables["u"], variables["y"]
    fit, test = slice(5200, 105200), slice(105200, 184000)
    return Benchmark(Record(u[fit], y[fit]), {"test": Record(u[test], y[test])}, 1 / 51200, 50)


def cascaded_tanks(folder: Folder) -> Benchmark:
    """The cascaded tanks (M. Schoukens, Mattsson, Wigren and Noël).

    The one test record is named "test". Its first `skip` outputs may set the start state.
    """
    path = _find(folder, "cascaded_tanks", "dataBenchmark.mat", "dataBenchmark.csv")
    if path.suffix == ".mat":
        u, u_test, y, y_test = map(_mat(path).__getitem__, ("uEst", "uVal", "yEst", "yVal"))
    else:
        u, u_test, y, y_test = _csv(path, range(4))
    return Benchmark(Record(u, y), {"test": Record(u_test, y_test)}, 4.0, 50)


def daisy(folder: Folder, name: str) -> Record:
    """The "dryer", "exchanger" or "glassfurnace" record of DaISy (B. De Moor, ed., KU Leuven)."""
    u, y = _DAISY_COLUMNS[check_choice(name, "DaISy record", _DAISY_COLUMNS)]
    table = np.loadtxt(_find(folder, "daisy", f"{name}.dat", f"{name}.dat.gz"))
    return Record(table[:, u].copy(), table[:, y].copy())


def gas_furnace(folder: Folder) -> Record:
    """Series J of Box and Jenkins: gas rate in, CO₂ concentration out."""
    return Record(*_csv(_find(folder, "gas_furnace", "gas-furnace.csv"), range(2)))


def nist(folder: Folder, name: str) -> NistProblem:
    """One of `NIST_PROBLEMS`. `x` is (N,), or (N, 2) for Nelson."""
    path = _find(folder, "nist_strd", check_choice(name, "NIST problem", NIST_PROBLEMS) + ".dat")
    lines = path.read_text(encoding="ascii").splitlines()
    header = "\n".join(lines[:60])
    rows = re.findall(r"^ *(b\d+) *= *(\S+) +(\S+) +(\S+) +(\S+) *$", header, re.MULTILINE)
    equation = re.search(r"^ *((?:y|log\[y\]) *=.*?)\+ +e *$", header, re.MULTILINE | re.DOTALL)
    squares = re.search(r"Residual Sum of Squares: *(\S+)", header)
    if not (rows and equation and squares):
        raise ValueError(f"{path} lacks the header of a NIST nonlinear regression problem")
    far, near, certified, stderr = ({row[0]: float(row[i]) for row in rows} for i in range(1, 5))
    table = np.loadtxt(lines[60:])
    x, y = table[:, 1:].squeeze().copy(), table[:, 0].copy()
    text = " ".join(equation[1].split())
    return NistProblem(name, text, x, y, (far, near), certified, stderr, float(squares[1]))


def _find(folder: Folder, subfolder: str, *names: str) -> Path:
    """The first of `names` that is in `folder` or in its `subfolder`."""
    root = Path(folder).expanduser()
    for path in (place / name for place in (root / subfolder, root) for name in names):
        if path.is_file():
            return path
    raise FileNotFoundError(
        f"found no {' or '.join(names)} in {root} or {root / subfolder}; "
        "help(lpem.datasets) says where the records are published"
    )


def _csv(path: Path, columns: range) -> Array:
    """Columns below one header line, each as a contiguous row."""
    return np.loadtxt(path, delimiter=",", skiprows=1, usecols=columns).T.copy()


def _mat(path: Path) -> dict[str, Any]:
    from scipy.io import loadmat

    return loadmat(path, simplify_cells=True)

"""The one place where users' arrays and options are checked and become experiments."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[np.float64]
Mask: TypeAlias = NDArray[np.bool_]
Seed: TypeAlias = int | np.random.Generator | None

INITIAL_MODES = ("estimate", "periodic", "zero")
MAX_CHANNELS = 64


@dataclass(frozen=True, eq=False)
class Experiment:
    """One record: `u` is (N, nu) and `y` is (N, ny), C-ordered float64, never written to.

    A time series has nu = 0, and a record without outputs has ny = 0. NaN in `y` is missing.
    """

    u: Array
    y: Array

    def __len__(self) -> int:
        return len(self.u)

    def head(self, samples: int) -> Experiment:
        """The first `samples` samples, without a copy."""
        return Experiment(self.u[:samples], self.y[:samples])

    def without_first(self, samples: int) -> Experiment:
        """With the first `samples` outputs missing; itself if they are."""
        if not samples or np.isnan(self.y[:samples]).all():
            return self
        y = self.y.copy()
        y[:samples] = np.nan
        return Experiment(self.u, y)


@dataclass(frozen=True, eq=False)
class Data:
    """Checked experiments, and whether the user gave them as a list."""

    experiments: tuple[Experiment, ...]
    listed: bool = False

    def __iter__(self) -> Iterator[Experiment]:
        return iter(self.experiments)

    def __len__(self) -> int:
        return len(self.experiments)

    @property
    def nu(self) -> int:
        return self.experiments[0].u.shape[1]

    @property
    def ny(self) -> int:
        return self.experiments[0].y.shape[1]

    @cached_property
    def observed(self) -> int:
        """The number of output values that are not missing."""
        return sum([e.y.size - int(np.count_nonzero(np.isnan(e.y))) for e in self.experiments])

    @cached_property
    def lengths(self) -> list[int]:
        """The number of samples in each experiment."""
        return [len(e.u) for e in self.experiments]

    @cached_property
    def size(self) -> float:
        """The Euclidean norm of the outputs."""
        squares = [float(np.vdot(e.y, e.y)) for e in self.experiments]
        pairs = zip(squares, self.experiments, strict=True)
        return sum([x if x == x else float(np.nansum(e.y * e.y)) for x, e in pairs]) ** 0.5

    def varies(self, name: str, channel: int) -> bool:
        """Whether a channel of "u" or "y" takes more than one value."""
        columns = [getattr(e, name)[:, channel] for e in self.experiments]
        if len(columns[0]) > 2 and abs(columns[0][-1] - columns[0][-2]) > 0:
            return True
        low, high = (f.reduce([f.reduce(x) for x in columns]) for f in (np.fmin, np.fmax))
        return bool(low < high)

    def without_first(self, samples: int) -> Data:
        """With the first `samples` outputs of each experiment missing; itself if they are."""
        if not samples or all(np.isnan(e.y[:samples]).all() for e in self):
            return self
        return Data(tuple(e.without_first(samples) for e in self), self.listed)

    def joined(self, name: str) -> Array:
        """The "u" or "y" of all experiments end to end."""
        signals = [getattr(e, name) for e in self.experiments]
        return signals[0] if len(signals) == 1 else np.concatenate(signals)

    def split(self, joined: Any) -> list[Any]:
        """A signal of the experiments end to end, as one part for each."""
        return np.split(joined, np.cumsum(self.lengths)[:-1])

    def with_gaps(self, joined: Array) -> Array:
        """A signal of the experiments end to end, with a zero between each and the next."""
        if len(self.experiments) == 1:
            return joined
        return np.insert(joined, np.cumsum(self.lengths[:-1]), 0.0, axis=0)

    def unpack(self, arrays: Sequence[Array]) -> Any:
        """Shape one (N, ny, ...) array for each experiment the way the user gave the data."""
        shaped = [a.reshape(len(a)) if a.shape[1] == 1 else a for a in arrays]
        return shaped if self.listed else shaped[0]


def as_data(u: Any, y: Any = None) -> Data:
    """Check `u` and `y`, either of which may be None, and pair them into experiments."""
    if u is None and y is None:
        raise ValueError("u is None and there is no y, so the length of the record is unknown")
    u_listed, y_listed = _is_list_of_records(u), _is_list_of_records(y)
    if u is not None and y is not None and u_listed != y_listed:
        many, one = ("u", "y") if u_listed else ("y", "u")
        raise ValueError(
            f"{many} is a list, which means several experiments, but {one} is one array; "
            f"for several channels pass np.column_stack({many})"
        )
    if not (u_listed or y_listed):
        return Data((_pair(u, y, ""),))
    us, ys = ([None] * len(y) if u is None else u), ([None] * len(u) if y is None else y)
    if len(us) != len(ys):
        raise ValueError(f"u has {len(us)} experiments but y has {len(ys)}")
    experiments: list[Experiment] = []
    for index, (one_u, one_y) in enumerate(zip(us, ys, strict=True)):
        where = f" (experiment {index})"
        experiments.append(_pair(one_u, one_y, where))
        for name in "uy":
            got = getattr(experiments[-1], name).shape[1]
            if got != (first := getattr(experiments[0], name).shape[1]):
                raise ValueError(f"{name} has {got} channels{where} but {first} in experiment 0")
    return Data(tuple(experiments), listed=True)


def as_signal(values: Any, name: str, where: str = "", *, missing: bool = False) -> Array:
    """One signal as (N, channels) float64. NaN passes only where samples may be `missing`."""
    array = as_real(values, name + where)
    if array.ndim not in (1, 2) or array.size == 0:
        raise ValueError(f"{name} has shape {array.shape}{where}; it must be (N,) or (N, channels)")
    array = np.ascontiguousarray(array.reshape(len(array), -1))
    samples, channels = array.shape
    if channels > MAX_CHANNELS or (samples == 1 and channels > 8):
        raise ValueError(
            f"{name} has shape {array.shape}{where}, but time is the first axis and at most "
            f"{MAX_CHANNELS} channels are taken; pass its transpose, {name}.T"
        )
    if np.count_nonzero(np.isfinite(array)) < array.size:
        bad = np.isinf(array) if missing else ~np.isfinite(array)
        if bad.any():
            sample, channel = np.argwhere(bad)[0]
            index = f"{sample}, {channel}" if channels > 1 else f"{sample}"
            rule = "mark a missing sample with NaN" if missing else "every value must be finite"
            raise ValueError(f"{name}[{index}] is {array[sample, channel]}{where}; {rule}")
    return array


def as_real(values: Any, name: str) -> Array:
    """Anything array-like as float64. Masked entries become NaN."""
    if type(values) is not np.ndarray and isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(np.result_type(values.dtype, np.float64)), np.nan)
    try:
        array = np.asarray(values)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"found values of type {array.dtype}")
        return array.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of real numbers: {error}") from None


def as_vector(values: Any, name: str, size: int | None = None) -> Array:
    """A flat list of finite numbers, of that `size` if one is given."""
    vector = as_real(values, name)
    if vector.ndim != 1 or not np.isfinite(vector).all() or size not in (None, len(vector)):
        raise ValueError(f"{name} is not a list of {size or 'finite'} numbers")
    return vector


def channel_name(name: str, channel: int, channels: int) -> str:
    """How a message refers to one channel of a signal."""
    return name if channels == 1 else f"{name}[:, {channel}]"


def check_choice(value: Any, name: str, choices: Collection[str]) -> str:
    """Return `value` if it is one of `choices`; the error lists them."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(map(repr, choices))}")
    return value


def check_count(value: Any, name: str, low: int = 0, high: int | None = None) -> int:
    """Return `value` as an int if it is a whole number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < low:
        raise ValueError(f"{name} is {value}; it must be at least {low}")
    if high is not None and value > high:
        raise ValueError(f"{name} is {value}; the limit is {high}")
    return int(value)


def generator(rng: Seed, purpose: str) -> np.random.Generator:
    """The generator for `rng`. An integer is mixed with `purpose`, so no two uses share draws."""
    if isinstance(rng, np.random.Generator):
        return rng
    if rng is None:
        return np.random.default_rng()
    return np.random.default_rng([check_count(rng, "rng"), zlib.crc32(purpose.encode())])


def _is_list_of_records(values: Any) -> bool:
    return isinstance(values, (list, tuple)) and len(values) > 0 and np.ndim(values[0]) > 0


def _pair(u: Any, y: Any, where: str) -> Experiment:
    if u is None:
        y = as_signal(y, "y", where, missing=True)
        return Experiment(np.empty((len(y), 0)), y)
    u = as_signal(u, "u", where)
    if y is None:
        return Experiment(u, np.empty((len(u), 0)))
    y = as_signal(y, "y", where, missing=True)
    if len(u) != len(y):
        turned = u.shape[1] == len(y) or y.shape[1] == len(u)
        hint = "; time is the first axis, so pass the transpose" if turned else ""
        raise ValueError(f"u has {len(u)} samples but y has {len(y)}{where}{hint}")
    return Experiment(u, y)

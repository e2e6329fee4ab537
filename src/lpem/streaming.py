"""Prediction while the record is still being measured, from Python or from compiled code."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np

from lpem._core.stream import Stream
from lpem.data.signals import Array, Data, Experiment, as_real, as_signal, check_choice
from lpem.models import prediction
from lpem.models.base import Model
from lpem.models.chain.model import Chain

_MAX_HEAD = 2**16  # samples that are held to infer an unknown start
# Each call infers that start anew for the first samples, and then only once the record has grown.
_EVERY_CALL = 256
_GROWTH = 1 / 16


class Predictor:
    """The one-step predictor of a block or linear model, fed a sample or a chunk at a time.

    Its memory does not grow with the record, and it gives what `model.predict` gives on the record
    so far. One object serves one record, from one thread at a time.

    Parameters
    ----------
    model : a model whose parameters all have values
    initial : {"zero", "estimate"}, optional
        The model's default if left out.

    Examples
    --------
    >>> from lpem import TF, Noise, Polynomial, Wiener
    >>> w = Noise(0.75, TF([1], [1, -0.5]))
    >>> predictor = Predictor(Wiener(TF([1]), Polynomial([0, 1]), w=w, v=None))
    >>> mean, var = predictor.update(0.0, 2.0)
    >>> mean, var = predictor.peek(1.0)
    >>> round(mean, 9), round(var, 9)
    (2.0, 0.75)
    """

    def __init__(self, model: Model, *, initial: str | None = None) -> None:
        self._model = _chain(model)
        self._initial = check_choice(model.check_initial(initial), "initial", ("zero", "estimate"))
        #: The pieces so far while they tell of the start, and how many more may wait unused.
        self._head: list[Experiment] = []
        self._patience = 0
        self._stream: Stream | None = None

    def update(self, u: Any, y: Any) -> tuple[Any, Any]:
        """Take the next samples, and return the `(mean, var)` that each was predicted to have.

        One sample is a number, or a vector of channels; a chunk has time as its first axis.
        """
        plain = isinstance(u, float) and isinstance(y, float) and math.isfinite(u + y)
        settled = self._stream is not None and not self._head
        if plain and settled and self._model.nu == self._model.ny == 1:
            return self._stream.step(u, y)  # type: ignore[union-attr]
        return self._run(u, y, True)

    def peek(self, u: Any = None) -> tuple[Any, Any]:
        """`(mean, var)` of the next outputs if the inputs were `u`. Nothing is changed."""
        return self._run(u, None, False)

    def _run(self, u: Any, y: Any, keep: bool) -> tuple[Any, Any]:
        nu, ny = self._model.nu or 0, self._model.ny or 1
        if (u is None) != (nu == 0) or (keep and y is None):
            raise ValueError(f"the model takes {nu} inputs and {ny} outputs, but u or y differs")
        given = [
            _samples(x, name, n) for x, name, n in ((u, "u", nu), (y, "y", ny)) if x is not None
        ]
        samples, single = (len(given[0][0]), given[0][1]) if given else (1, True)
        if len(given) == 2 and len(given[1][0]) != samples:
            raise ValueError(f"u has {samples} samples but y has {len(given[1][0])}")
        piece = Experiment(
            given[0][0] if nu else np.empty((samples, 0)),
            given[-1][0] if keep else np.full((samples, ny), np.nan),
        )
        if self._stream is None or (keep and self._head and samples > self._patience):
            mean, var = self._begin(piece, keep)
        else:
            _, mean, var = self._stream(piece.u, piece.y, keep)
            if keep and self._head:
                self._head.append(Experiment(piece.u.copy(), piece.y.copy()))
                self._patience -= samples
        if ny == 1:
            return (mean.item(), var.item()) if single else (mean[:, 0], var[:, 0, 0])
        return (mean[0], var[0]) if single else (mean, var)

    def _begin(self, piece: Experiment, keep: bool) -> tuple[Array, Array]:
        """Predict from the whole record, and start the kernel from the state that it tells."""
        pieces = [*self._head, piece]
        record = Experiment(np.vstack([p.u for p in pieces]), np.vstack([p.y for p in pieces]))
        point = self._model.point(Data((record,)), self._initial)
        if keep and not (point.states or point.dead_time):  # the start is known
            stream = point.stream(None)
            _, mean, var = stream(record.u, record.y)
            self._stream = stream
            return mean, var
        mean, var, start = prediction.predict_with_start(
            point, record, first=len(record) - len(piece)
        )
        if not keep:
            return mean, var
        told = len(record) - point.dead_time
        forgotten = told > 0 and (start is None or len(record) > 2 * point.memory + 1)
        if forgotten or told >= _EVERY_CALL:
            record = record.without_first(point.dead_time)
            if start is not None and not forgotten:
                start = prediction.likeliest_start(point, record, start)
            stream = point.stream(start)
            stream(record.u, record.y)
            self._stream, self._patience = stream, int(_GROWTH * told)
        self._head = [] if forgotten or told > _MAX_HEAD else [record]
        return mean, var


def stream_kernel(model: Model, *, initial: str = "zero") -> Stream:
    """The compiled predictor of `model` on a new record, for Cython code to call without the GIL.

    With `initial="estimate"` it starts from the equilibrium for the first input.
    """
    chain = _chain(model)
    check_choice(initial, "initial", ("zero", "estimate"))
    return chain.at(chain.coordinates(), initial).stream(None)


def get_include() -> str:
    """The folder to give Cython as an include path, for `from lpem.kernels cimport ...`."""
    return str(Path(__file__).resolve().parents[1])


def _chain(model: Model) -> Chain:
    if not isinstance(model, Chain):
        raise TypeError(
            f"only block and linear models predict sample by sample; {type(model).__name__} needs "
            "the whole record, so use its predict"
        )
    model.theta()
    return model


def _samples(values: Any, name: str, channels: int) -> tuple[Array, bool]:
    """(N, channels), and whether the user gave one sample."""
    array = as_real(values, name)
    single = array.ndim == (0 if channels == 1 else 1)
    if single and array.size == channels:  # checked as a column, since one row may be wide
        array = as_signal(array.reshape(-1), name, missing=name == "y").reshape(1, -1)
    else:
        array = as_signal(array, name, missing=name == "y")
    if array.shape[1] != channels:
        raise ValueError(
            f"{name} has shape {np.shape(values)} but the model has {channels} channels"
        )
    return array, single

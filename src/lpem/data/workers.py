"""Maps functions over experiments: in turn, on threads, or on an executor."""

from __future__ import annotations

import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import (
    CancelledError,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
    wait,
)
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np

from lpem.data.signals import Experiment, check_count

T = TypeVar("T")
Group: TypeAlias = Sequence[Experiment]

MAX_WORKERS = 1024
_RESENDS = 3  # times that one evaluation may lose a worker


class Workers:
    """Where the work of one call runs. Outside its `with` block, everything runs in turn."""

    def __init__(self, workers: int = 1, executor: Any = None) -> None:
        self.count = check_count(workers, "workers", 1, MAX_WORKERS)
        if executor is not None:
            if not callable(getattr(executor, "submit", None)):
                raise TypeError(
                    f"executor must be a concurrent.futures executor or a Dask Client, "
                    f"not {executor!r}"
                )
            if workers > 1:
                raise ValueError("give workers or executor, not both: an executor has its own")
        self._given = executor
        self._executor: Any = None
        self._placed: dict[Experiment, Any] = {}
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        self._executor = self._given
        if self.count > 1:
            self._executor = ThreadPoolExecutor(self.count, "lpem")
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        if self.count > 1:  # after Ctrl-C, the caller does not wait for running tasks
            self._executor.shutdown(wait=error is not KeyboardInterrupt, cancel_futures=True)
        self._executor = None
        self._placed.clear()
        self._cleanup.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, ()  # a copy in another process works in turn

    @property
    def in_turn(self) -> bool:
        """Whether everything runs in the calling thread."""
        return self._executor is None

    @property
    def _dask(self) -> bool:
        return hasattr(self._executor, "scatter")

    def split(self, experiments: Group) -> list[slice]:
        """Consecutive runs of experiments of about equal length, one for each task."""
        if self.in_turn or len(experiments) == 1:
            return [slice(0, len(experiments))]
        lengths = np.array([len(experiment) for experiment in experiments])
        middles = (np.cumsum(lengths) - lengths / 2) / lengths.sum()
        task = (middles * (self.count if self.count > 1 else MAX_WORKERS)).astype(int)
        edges = [0, *(np.flatnonzero(np.diff(task)) + 1).tolist(), len(experiments)]
        return [slice(*edges[i : i + 2]) for i in range(len(edges) - 1)]

    def over(self, tasks: Sequence[Callable[[Group], T]], groups: Sequence[Group]) -> list[T]:
        """`task(group)` for each pair. An experiment is sent to the workers only once."""
        if self.in_turn or (len(tasks) == 1 and self.count > 1):
            return [task(group) for task, group in zip(tasks, groups, strict=True)]
        resends = 0
        while True:
            self._place([one for group in groups for one in group if one not in self._placed])
            futures = [
                self._submit(partial(_on_placed, task), *(self._placed[one] for one in group))
                for task, group in zip(tasks, groups, strict=True)
            ]
            try:
                return self._executor.gather(futures) if self._dask else list(map(_result, futures))
            except Exception as error:
                # Dask reruns the tasks of a dead worker, but it cannot restore scattered data.
                if not self._dask or not _lost_data(error) or (resends := resends + 1) > _RESENDS:
                    raise
                self._placed = {e: f for e, f in self._placed.items() if f.status == "finished"}
            finally:
                for future in futures:
                    if not future.done():
                        future.cancel()

    def each(self, tasks: Iterable[Callable[[], T]]) -> Iterator[T | Exception]:
        """The result of each task, in order, or the error that it or its worker ended with."""
        pending: deque[Any] = deque()
        try:
            for task in tasks:
                if self.in_turn:
                    yield _outcome(task)
                    continue
                future = _outcome(partial(self._submit, task))  # a broken pool refuses tasks
                pending.append(future)
            while pending:
                failed = isinstance(pending[0], Exception)
                yield pending[0] if failed else _outcome(partial(_result, pending[0]))
                pending.popleft()
        finally:
            for future in pending:
                if not isinstance(future, Exception):
                    future.cancel()

    def _submit(self, function: Callable[..., Any], *arguments: Any) -> Any:
        # Dask would otherwise hash the arguments to name the task.
        return self._executor.submit(function, *arguments, **{"pure": False} if self._dask else {})

    def _place(self, experiments: list[Experiment]) -> None:
        handles: Sequence[Any] = experiments
        if experiments and self._dask:
            # Unlike `scatter`, a task waits for a worker, and makes an adaptive cluster start one.
            self._submit(int).result()
            handles = self._executor.scatter(experiments, hash=False)
        elif experiments and isinstance(self._executor, ProcessPoolExecutor):
            folder = tempfile.TemporaryDirectory(prefix="lpem", ignore_cleanup_errors=True)
            path = Path(self._cleanup.enter_context(folder))
            handles = [_Mapped.write(one, path, i) for i, one in enumerate(experiments)]
        self._placed.update(zip(experiments, handles, strict=True))


@dataclass(frozen=True)
class _Mapped:
    """An experiment in files, which the processes of one machine share through its page cache."""

    u: Path
    y: Path

    @classmethod
    def write(cls, experiment: Experiment, folder: Path, index: int) -> _Mapped:
        files = cls(folder / f"u{index}.npy", folder / f"y{index}.npy")
        np.save(files.u, experiment.u)
        np.save(files.y, experiment.y)
        return files

    def read(self) -> Experiment:
        return Experiment(*(np.asarray(np.load(f, mmap_mode="r")) for f in (self.u, self.y)))


def _on_placed(task: Callable[[Group], T], *handles: Experiment | _Mapped) -> T:
    with np.errstate(all="ignore"):  # as in the calling thread, where the solver has set it
        return task([one.read() if isinstance(one, _Mapped) else one for one in handles])


def _result(future: Any) -> Any:
    # Windows delivers Ctrl-C only between waits.
    while isinstance(future, Future) and not future.done():
        wait([future], timeout=0.2)
    return future.result()


def _outcome(call: Callable[[], T]) -> T | Exception:
    try:
        return call()
    except Exception as error:
        return error


def _lost_data(error: Exception) -> bool:
    from distributed import KilledWorker

    return isinstance(error, CancelledError | KilledWorker)

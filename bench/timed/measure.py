"""The CPU time of a job at each length of record, within a limit."""

import resource
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

#: The shortest record, from which the time of a longer one is foreseen.
SHORT = 500


class Cell(NamedTuple):
    """A time, or None with the reason in `mark`."""

    seconds: float | None
    mark: str = ""
    answer: np.ndarray | None = None


@dataclass(eq=False)
class Job:
    """`call(*data(n))` is timed. `answer(value, *data(n))` gives numbers to compare with a rival's.

    A job keeps its cells, so the rows that share one share its runs.
    """

    call: Callable
    data: Callable
    answer: Callable = lambda value, *data: value
    name: str = ""
    #: Makes each call's arguments from the data, so that none gains from what an earlier one kept.
    fresh: Callable = lambda *data: data
    #: For a job whose memory grows as N².
    dense: bool = False
    cells: dict[int, Cell] = field(default_factory=dict)

    def cell(self, n, limit):
        if n not in self.cells:
            if self.dense and n > SHORT:
                return Cell(None, "dense")
            self.cells[n] = self._run(n, limit) if self._fits(n, limit) else Cell(None, "left out")
        return self.cells[n]

    def _fits(self, n, limit):
        """Whether the times at shorter lengths foretell one within the limit."""
        if n <= SHORT or limit == np.inf:
            return True
        first = self.cell(SHORT, limit).seconds
        while True:
            last = max(length for length in self.cells if length < n)
            now = self.cells[last].seconds
            if now is None or first is None:
                return False
            if now > 2 * first:
                return first + (now - first) * (n - SHORT) / (last - SHORT) <= limit
            if now * n / last <= limit or n <= 16 * last:
                return True
            # Overhead may still hide the cost of a sample, so a longer record has to tell.
            self.cells[4 * last] = self._run(4 * last, limit)

    def _run(self, n, limit):
        """The least of up to 20 calls, which stop once they have taken 0.15 s."""
        times = []
        try:
            signal.signal(signal.SIGALRM, _overdue)
            signal.alarm(0 if limit == np.inf else int(3 * limit) + 1)
            data = self.data(n)
            # A job's first call may import a package, so it gets a second chance.
            least = 1 if self.cells else 2
            while len(times) < 20 and sum(times) < (0.15 if len(times) >= least else 5):
                arguments = self.fresh(*data)
                begin = _clock()
                value = self.call(*arguments)
                times.append(_clock() - begin)
            signal.alarm(0)
            answer = np.ravel(self.answer(value, *data))
        except _Overdue:
            return Cell(None, "left out")
        except ModuleNotFoundError as error:
            return Cell(None, f"no {error.name}")
        except Exception as error:  # one broken row must not cost the rest of the table
            print(f"N = {n}: {error!r}", file=sys.stderr)
            return Cell(None, "failed")
        finally:
            signal.alarm(0)
        results = value if isinstance(value, list) else [value]
        converged = all(getattr(result, "converged", True) for result in results)
        return Cell(min(times), "" if converged else "!", answer[:: 1 + len(answer) // 5000].copy())


class _Overdue(BaseException):
    """Not an Exception, which the code under test might catch."""


def _overdue(*_):
    raise _Overdue


def _clock():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


class Row(NamedTuple):
    """lpem's job beside a baseline."""

    name: str
    ours: Job
    baseline: Job
    #: The relative gap allowed between their answers, or that as a function of N. It is None
    #: where they do not give the same quantity.
    tolerance: float | Callable | None = 0.01
    #: Whether the baseline does less than lpem, as its name then says.
    easier: bool = False

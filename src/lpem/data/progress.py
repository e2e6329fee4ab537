"""A one-line progress bar on stderr, drawn only once a call has run for a while."""

from __future__ import annotations

import sys
from collections.abc import Callable
from itertools import count
from time import monotonic
from typing import Self

_DELAY = 1.0  # seconds before a bar that was not asked for appears
_REDRAW = 0.1
_WIDTH = 24


class Progress:
    """`show` is True for always, False for never, and None for long calls on a terminal."""

    def __init__(self, show: bool | None = False) -> None:
        if show not in (None, True, False):
            raise TypeError(f"progress must be True, False or None, not {show!r}")
        self._show, self._drawn, self._frames = show, 0, 0
        self._due = monotonic() + (0.0 if show else _DELAY)

    def update(self, text: str, share: float | None = None) -> None:
        """Draw `text` beside a bar that is `share` full, or that only moves if that is unknown."""
        if self._show is False or monotonic() < self._due:
            return
        if sys.stderr is None or not (self._show or sys.stderr.isatty()):
            self._show = False
            return
        self._due, self._frames = monotonic() + _REDRAW, self._frames + 1
        if share is None:
            bar = " " * (self._frames % (_WIDTH - 2)) + "==="
        else:
            bar = "=" * round(_WIDTH * share)
        line = f"[{bar:{_WIDTH}}] {text}"[:79]
        print(f"\r{line:{self._drawn}}", end="", file=sys.stderr, flush=True)
        self._drawn = len(line)

    def steps(self, method: str, samples: int) -> Callable[[float], None] | None:
        """What a search calls with its value after each step; None if nothing is shown."""
        if self._show is False:
            return None
        step = count(1)
        return lambda value: self.update(f"{method}: step {next(step)}, cost {value / samples:.7g}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._drawn:
            print(f"\r{'':{self._drawn}}\r", end="", file=sys.stderr, flush=True)
        self._show, self._drawn = False, 0

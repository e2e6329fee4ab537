"""Reading the files that a command names, and checking those that it is to write."""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from lpem.cli.console import note
from lpem.data.signals import as_data
from lpem.io.reading import Measurement, read
from lpem.io.sampling import TOLERANCE
from lpem.io.table import GARBLED

_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " "}


def read_measured(files: Sequence[str], options: Namespace) -> Measurement:
    """Read `files`, and say on stderr what was found."""
    measured = read(
        files,
        options.u,
        options.y,
        time=options.time,
        header=options.header,
        delimiter=_DELIMITERS.get(options.delimiter, options.delimiter),
        decimal=options.decimal,
        sheet=options.sheet,
        encoding=options.encoding,
    )
    data = as_data(*measured)
    samples = sum(map(len, data))
    facts = [f"{samples} samples" + (f" in {len(data)} experiments" if len(data) > 1 else "")]
    for role, names in (("u", measured.u_names), ("y", measured.y_names)):
        facts += [f"{role} = {', '.join(map(repr, names))}"] if names else []
    if missing := samples * data.ny - data.observed:
        facts.append(f"{missing} outputs missing")
    if measured.sample_time:
        facts.append(f"sample time {measured.sample_time:.6g}")
    note("Read " + "; ".join(facts))
    if "\ufffd" in "".join(measured.u_names + measured.y_names):
        note(f"lpem: warning: a name is garbled, as {GARBLED}")
    return measured


def check_sample_time(measured: Measurement, fitted: float | None) -> None:
    """Warn if a model that was fitted at one sample time is used at another."""
    step = measured.sample_time
    if step and fitted and not math.isclose(step, fitted, rel_tol=TOLERANCE):
        note(f"lpem: warning: the sample time is {step:.6g}, but the model's is {fitted:.6g}")


def check_targets(targets: Sequence[str | None], sources: Sequence[str]) -> None:
    """Refuse, before any work is done, files that cannot or must not be written."""
    for target in (Path(t).expanduser() for t in targets if t is not None):
        if target.is_dir() or not target.parent.is_dir():
            raise ValueError(f"cannot write {target}: name a file in a folder that exists")
        if target.resolve() in (Path(source).expanduser().resolve() for source in sources):
            raise ValueError(f"{target} is also read, and would be overwritten")

"""What `lpem fit` and `lpem simulate` share: reading files, scoring and reporting."""

from __future__ import annotations

import json
import math
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lpem.io.reading import Measurement, read
from lpem.io.sampling import TOLERANCE
from lpem.signals import INITIAL_MODES, as_data

ERROR, NOT_CONVERGED = 1, 3  # argparse exits with 2
_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " "}


def add_file_options(parser: ArgumentParser, *, y_required: bool) -> None:
    """The options that say how to read a measurement file and how its records start."""
    parser.add_argument(
        "files",
        metavar="FILE",
        nargs="+",
        help="delimited text, .xlsx, .mat, .npy or .npz; several files are several experiments",
    )
    add = parser.add_argument_group("columns, by name or by number from 0").add_argument
    column: dict[str, Any] = {"metavar": "COLUMN", "action": "append"}
    add("--u", help="input; repeat for several channels", **column)
    add("--y", help="output; repeat for several channels", required=y_required, **column)
    add("--time", metavar="COLUMN", help="time, or 'none' (default: one named t or time)")

    add = parser.add_argument_group("file layout, found by default").add_argument
    add("--header", metavar="LINE", type=int, help="line of the column names, from 1; 0 for none")
    add("--delimiter", metavar="CHAR", help="one character, 'tab' or 'space'")
    add("--decimal", metavar="MARK", choices=(".", ","), help="'.' or ','")
    add("--sheet", metavar="NAME", help="sheet of a workbook")
    add("--encoding", metavar="NAME", default="utf-8-sig", help="of text (default: UTF-8)")

    add = parser.add_argument_group("how records start").add_mutually_exclusive_group().add_argument
    add("--initial", choices=INITIAL_MODES, help="from an unknown state, periodic, or at rest")
    add(
        "--periodic",
        dest="initial",
        action="store_const",
        const="periodic",
        help="each record is whole periods in steady state",
    )


def add_score_options(parser: ArgumentParser, title: str) -> Any:
    """The options of `Result.compare`. Returns the function that adds more to their group."""
    add = parser.add_argument_group(title).add_argument
    add(
        "--noise-free",
        "--no-process-noise",
        action="store_true",
        help="simulate with no process noise, for records taken without it (default: the mean)",
    )
    add("--steps", metavar="K", type=int, help="predict from outputs at least K samples old")
    add("--skip", metavar="N", type=int, default=0, help="leave N first samples out of the error")
    add("--estimate-on", metavar="N", type=int, help="let only N first outputs set the start state")
    return add


def has_score_options(options: Namespace) -> bool:
    """Whether any option of `add_score_options` was given."""
    counts = (options.steps, options.estimate_on)
    return bool(options.noise_free or options.skip or counts != (None, None))


def read_files(files: Sequence[str], options: Namespace) -> Measurement:
    """Read `files`, and say on stderr what was found."""
    measured = read(
        files,
        options.u,
        options.y,
        time=False if options.time == "none" else options.time,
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
    return measured


def check_sample_time(measured: Measurement, fitted: float | None) -> None:
    """Warn if a model that was fitted at one sample time is used at another."""
    step = measured.sample_time
    if step and fitted and not math.isclose(step, fitted, rel_tol=TOLERANCE):
        note(f"lpem: warning: the sample time is {step:.6g}, but the model's is {fitted:.6g}")


def check_targets(targets: Sequence[str | None], sources: Sequence[str]) -> None:
    """Refuse, before any work is done, files that cannot or must not be written."""
    for target in (Path(t) for t in targets if t is not None):
        if target.is_dir() or not target.parent.is_dir():
            raise ValueError(f"cannot write {target}: name a file in a folder that exists")
        if target.resolve() in (Path(source).resolve() for source in sources):
            raise ValueError(f"{target} is also read, and would be overwritten")


def print_json(report: dict[str, Any]) -> None:
    """Print strict JSON, in which a number that is not finite is null."""
    print(json.dumps(_finite(report), indent=2, allow_nan=False))


def note(text: str) -> None:
    """Tell the user something without touching the results on stdout."""
    print(text, file=sys.stderr, flush=True)


def _finite(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

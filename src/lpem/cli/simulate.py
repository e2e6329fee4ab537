"""Write a saved model's predictions for a measurement file, and their error."""

from __future__ import annotations

import csv
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, TextIO

import numpy as np

from lpem.cli import options as shared
from lpem.cli.scores import score
from lpem.io.atomic import replacing
from lpem.io.reading import Measurement
from lpem.models.base import Model
from lpem.result import load

EXAMPLES = """\
examples:
  lpem simulate model.json plan.csv --u valve > predicted.csv
  lpem simulate model.json log.csv --u valve --y level --steps 10 --out predicted.csv
  lpem simulate model.json WH_TestDataset.mat --u u --y y --periodic --noise-free --out test.csv

The error goes to stdout, or to stderr while the table goes to stdout."""


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a file from 'lpem fit --save'")
    shared.add_file_options(parser, y_required=False)
    shared.add_score_options(parser, "prediction")
    add = parser.add_argument_group("results").add_argument
    add("--out", metavar="FILE", help="write the table here as CSV (default: stdout)")
    add("--json", action="store_true", help="print the error as JSON, and no table")


def run(options: Namespace) -> int:
    needs_y = options.json or options.skip or (options.steps, options.estimate_on) != (None, None)
    if needs_y and not options.y:
        raise ValueError("--json, --steps, --skip and --estimate-on need the measured output, --y")
    shared.check_targets([options.out], [options.model, *options.files])
    result = load(options.model)
    if not isinstance(result.model, Model):
        raise ValueError(f"{options.model} holds no dynamic model")
    if result.model.nu and not options.u:
        raise ValueError("the model has an input; name its column with --u")
    measured = shared.read_files(options.files, options)
    shared.check_sample_time(measured, result.sample_time)

    scores = score(result, measured, options) if options.y else None
    if scores:
        predicted = scores.comparison.y_hat
    elif options.noise_free:
        predicted = result.model.simulate(measured.u, noise=False, initial=options.initial)
    else:
        predicted = result.model.mean(measured.u, initial=options.initial)

    if options.out:
        with replacing(options.out) as file:
            _write(file, measured, predicted)
        shared.note(f"Saved {options.out}")
    elif not options.json:
        _write(sys.stdout, measured, predicted)
    if scores and options.json:
        shared.print_json(scores.report)
    elif scores:
        print(scores.text, file=sys.stdout if options.out else sys.stderr)
    return 0


def _write(file: TextIO, measured: Measurement, predicted: Any) -> None:
    """Inputs, outputs and predictions; experiments side by side, as `lpem.read` takes them."""
    channels = len(_channels(predicted))
    outputs = measured.y_names or (["y"] if channels == 1 else [f"y{i}" for i in range(channels)])
    names = [*measured.u_names, *measured.y_names, *(f"{name} predicted" for name in outputs)]
    signals = [*_channels(measured.u), *_channels(measured.y), *_channels(predicted)]
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(_literal(n) for n, signal in zip(names, signals, strict=True) for _ in signal)
    columns = [column for signal in signals for column in signal]
    for start in range(0, max(map(len, columns)), 2**16):
        chunks = (column[start : start + 2**16] for column in columns)
        writer.writerows(zip_longest(*(np.where(np.isnan(c), None, c) for c in chunks)))


def _channels(signal: Any) -> list[Sequence[Any]]:
    """For each channel, its samples in each experiment."""
    records = [] if signal is None else signal if isinstance(signal, list) else [signal]
    return list(zip(*(record.reshape(len(record), -1).T for record in records), strict=True))


def _literal(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return "'" + name if name.lstrip().startswith(("=", "+", "-", "@")) else name

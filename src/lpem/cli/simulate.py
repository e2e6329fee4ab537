"""`lpem simulate`."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import Any, BinaryIO

from lpem.cli import files
from lpem.cli.console import note, print_json
from lpem.cli.scores import score
from lpem.io.atomic import replacing
from lpem.io.reading import Measurement
from lpem.io.writing import write_table
from lpem.models.base import Model
from lpem.report.result import load


def run(options: Namespace) -> int:
    needs_y = options.json or options.skip or (options.steps, options.estimate_on) != (None, None)
    if needs_y and not options.y:
        raise ValueError("--json, --steps, --skip and --estimate-on need the measured output, --y")
    files.check_targets([options.out], [options.model, *options.files])
    result = load(options.model)
    if not isinstance(result.model, Model):
        raise ValueError(f"{options.model} holds no dynamic model")
    if result.model.nu and not options.u:
        raise ValueError("the model has an input; name its column with --u")
    measured = files.read_measured(options.files, options)
    files.check_sample_time(measured, result.sample_time)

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
        note(f"Saved {options.out}")
    elif not options.json:
        _write(sys.stdout.buffer, measured, predicted)
    if scores and options.json:
        print_json(scores.report)
    elif scores:
        print(scores.text, file=sys.stdout if options.out else sys.stderr)
    return 0


def _write(file: BinaryIO, measured: Measurement, predicted: Any) -> None:
    """Inputs, outputs and predictions; experiments side by side, as `lpem.read` takes them."""
    channels = len(_channels(predicted))
    outputs = measured.y_names or (["y"] if channels == 1 else [f"y{i}" for i in range(channels)])
    names = [*measured.u_names, *measured.y_names, *(f"{name} predicted" for name in outputs)]
    signals = [*_channels(measured.u), *_channels(measured.y), *_channels(predicted)]
    pairs = zip(names, signals, strict=True)
    write_table(file, [(name, column) for name, signal in pairs for column in signal])


def _channels(signal: Any) -> list[Sequence[Any]]:
    """For each channel, its samples in each experiment."""
    records = [] if signal is None else signal if isinstance(signal, list) else [signal]
    return list(zip(*(record.reshape(len(record), -1).T for record in records), strict=True))

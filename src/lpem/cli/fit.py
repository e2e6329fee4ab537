"""`lpem fit`."""

from __future__ import annotations

import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

from lpem.cli import files
from lpem.cli.console import NOT_CONVERGED, note, print_json
from lpem.cli.scores import score
from lpem.cli.structures import build
from lpem.fitting import fit
from lpem.io.atomic import replacing
from lpem.report.result import ConvergenceWarning


def run(options: Namespace) -> int:
    model = build(options)
    files.check_targets([options.save, options.plot], options.files + (options.validate or []))
    if options.plot:
        _prepare_plot(Path(options.plot))
    counted = (options.steps, options.estimate_on) != (None, None)
    if not options.validate and (options.noise_free or options.skip or counted):
        raise ValueError("--noise-free, --steps, --skip and --estimate-on need --validate FILE")
    measured = files.read_measured(options.files, options)
    validation = options.validate and files.read_measured(options.validate, options)
    if validation:
        files.check_sample_time(validation, measured.sample_time)

    passed = ("method", "initial", "loss", "max_iter", "workers", "rng")
    given = {name: getattr(options, name) for name in passed}
    note(f"Fitting the {options.model} model")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # told last, with the exit status
        result = fit(model, *measured, **{k: v for k, v in given.items() if v is not None})
    if options.save:
        result.sample_time = measured.sample_time
        result.save(options.save)
        note(f"Saved {options.save}")

    if not options.json:
        print(result.summary())
    scores = validation and score(result, validation, options)
    if options.json:
        names = ("params", "stderr", "converged", "message", "method", "cost", "iterations")
        report: dict[str, Any] = {name: getattr(result, name) for name in names}
        report |= {"samples": result.samples, "sample_time": measured.sample_time}
        report["outliers"] = [samples.tolist() for samples in result.outliers]
        print_json(report | ({"validation": scores.report} if scores else {}))
    elif scores:
        print(f"\n{scores.text}")
    if options.plot:
        with replacing(options.plot) as file:
            result.plot().savefig(file, format=Path(options.plot).suffix[1:].lower(), dpi=150)
        note(f"Saved {options.plot}")
    if not result.converged:
        note(f"lpem: the fit did not converge: {result.message}")
    return 0 if result.converged else NOT_CONVERGED


def _prepare_plot(path: Path) -> None:
    try:
        import matplotlib
    except ImportError:
        raise ImportError("--plot needs: pip install 'lpem[plot]'") from None
    if path.suffix.lower() not in (".png", ".pdf", ".svg", ".jpg", ".eps"):
        raise ValueError(f"--plot is {path}; its name must end in .png, .pdf or .svg")
    matplotlib.use("agg")

"""Fit a model to measurement files and print its summary."""

from __future__ import annotations

import warnings
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from lpem.cli import options as shared
from lpem.cli.scores import score
from lpem.cli.structures import add_model_options, build
from lpem.fitting import fit
from lpem.result import ConvergenceWarning

EXAMPLES = """\
examples:
  lpem fit log.csv --u valve --y level --model wiener --order 2 --save model.json
  lpem fit run1.xlsx run2.xlsx --u 1 --y 2 --model bj --order 3 0 2 1 3 --json
  lpem fit WH_EstimationExample.csv --u u --y y --model wh --order 3 3 --periodic \\
      --nonlinearity sigmoid --process-noise 3 --validate WH_TestDataset.mat --noise-free

exit status: 0 converged, 1 error, 2 wrong usage, 3 not converged (results are still written)"""


def add_options(parser: ArgumentParser) -> None:
    shared.add_file_options(parser, y_required=True)
    add_model_options(parser)
    add = parser.add_argument_group("search").add_argument
    add(
        "--method",
        type=str.lower,
        help="auto (default), oe-qpem, oe-wqpem, ol-qpem, ol-wqpem, one-step-ml or cpf-saem",
    )
    add("--max-iter", metavar="N", type=int, help="limit on the steps of each search")
    add("--workers", metavar="N", type=int, help="threads (default: 1)")
    add("--seed", metavar="N", type=int, dest="rng", help="for the methods that draw")

    add = shared.add_score_options(parser, "validation")
    add("--validate", metavar="FILE", nargs="+", help="score the model on files laid out alike")

    add = parser.add_argument_group("results").add_argument
    add("--save", metavar="FILE", help="write the model as JSON, for 'lpem simulate' or lpem.load")
    add("--plot", metavar="FILE", help="write a figure of the fit: .png, .pdf or .svg")
    add("--json", action="store_true", help="print one JSON object instead of the summary")


def run(options: Namespace) -> int:
    model = build(options)
    shared.check_targets([options.save, options.plot], options.files + (options.validate or []))
    if options.plot:
        _prepare_plot(Path(options.plot))
    if not options.validate and shared.has_score_options(options):
        raise ValueError("--noise-free, --steps, --skip and --estimate-on need --validate FILE")
    measured = shared.read_files(options.files, options)
    validation = options.validate and shared.read_files(options.validate, options)
    if validation:
        shared.check_sample_time(validation, measured.sample_time)

    given = {k: getattr(options, k) for k in ("method", "initial", "max_iter", "workers", "rng")}
    shared.note(f"Fitting {type(model).__name__}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # told last, with the exit status
        result = fit(model, *measured, **{k: v for k, v in given.items() if v is not None})
    if options.save:
        result.sample_time = measured.sample_time
        result.save(options.save)
        shared.note(f"Saved {options.save}")

    if not options.json:
        print(result.summary())
    scores = validation and score(result, validation, options)
    if options.json:
        names = ("params", "stderr", "converged", "message", "method", "cost", "iterations")
        report: dict[str, Any] = {name: getattr(result, name) for name in names}
        report |= {"samples": result.samples, "sample_time": measured.sample_time}
        shared.print_json(report | ({"validation": scores.report} if scores else {}))
    elif scores:
        print(f"\n{scores.text}")
    if options.plot:
        result.plot().savefig(options.plot, dpi=150)
        shared.note(f"Saved {options.plot}")
    if not result.converged:
        shared.note(f"lpem: the fit did not converge: {result.message}")
    return 0 if result.converged else shared.NOT_CONVERGED


def _prepare_plot(path: Path) -> None:
    try:
        import matplotlib
    except ImportError:
        raise ImportError("--plot needs: pip install 'lpem[plot]'") from None
    if path.suffix.lower() not in (".png", ".pdf", ".svg", ".jpg", ".eps"):
        raise ValueError(f"--plot is {path}; its name must end in .png, .pdf or .svg")
    matplotlib.use("agg")

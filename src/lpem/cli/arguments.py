"""The commands' options and help. Nothing numerical is imported, so that help comes at once."""

from __future__ import annotations

from argparse import ArgumentParser, RawDescriptionHelpFormatter
from typing import Any

from lpem import __version__

#: The orders that each model takes.
ORDERS = {
    "wh": "N1 N2",
    "wiener": "N",
    "hammerstein": "N",
    "hw": "N",
    "arx": "NA NB [NK]",
    "armax": "NA NB NC [NK]",
    "oe": "NB NF [NK]",
    "bj": "NB NC ND NF [NK]",
}
DEFAULT_NONLINEARITY = "polynomial:3"

_DEMO_EXAMPLES = """\
examples:
  lpem demo
  lpem demo --samples 10000 --seed 3"""

_FIT_EXAMPLES = """\
examples:
  lpem fit log.csv --u valve --y level --model wiener --order 2 --save model.json
  lpem fit run1.xlsx run2.xlsx --u 1 --y 2 --model bj --order 3 0 2 1 3 --json
  lpem fit WH_EstimationExample.csv --u u --y y --model wh --order 3 3 --periodic \\
      --nonlinearity sigmoid --validate WH_TestDataset.mat --noise-free

exit status: 0 converged, 1 error, 2 wrong usage, 3 not converged (results are still written)"""

_SIMULATE_EXAMPLES = """\
examples:
  lpem simulate model.json plan.csv --u valve > predicted.csv
  lpem simulate model.json log.csv --u valve --y level --steps 10 --out predicted.csv
  lpem simulate model.json WH_TestDataset.mat --u u --y y --periodic --noise-free --out test.csv

The error goes to stdout, or to stderr while the table goes to stdout."""


def parser() -> ArgumentParser:
    """The parser of the whole command line. It leaves the command's name in `command`."""
    whole = ArgumentParser(
        prog="lpem",
        description="Fit stochastic nonlinear dynamic models to measured signals.",
        epilog="Try 'lpem demo' first. 'lpem fit --help' has examples.",
    )
    whole.add_argument("--version", action="version", version=f"lpem {__version__}")
    commands = whole.add_subparsers(required=True, metavar="COMMAND", dest="command")

    def add(name: str, purpose: str, examples: str) -> ArgumentParser:
        return commands.add_parser(
            name, help=purpose, description=purpose, epilog=examples,
            formatter_class=RawDescriptionHelpFormatter, allow_abbrev=False,
        )  # fmt: skip

    demo = "Simulate a long record, fit it from no start values, and compare with the truth."
    fit = "Fit a model to measurement files and print its summary."
    simulate = "Write a saved model's predictions for a measurement file, and their error."
    _add_demo_options(add("demo", demo, _DEMO_EXAMPLES))
    _add_fit_options(add("fit", fit, _FIT_EXAMPLES))
    _add_simulate_options(add("simulate", simulate, _SIMULATE_EXAMPLES))
    return whole


def _add_demo_options(parser: ArgumentParser) -> None:
    parser.add_argument("--samples", metavar="N", type=int, default=81_920, help="default: 81920")
    parser.add_argument("--seed", metavar="N", type=int, default=0, help="default: 0")


def _add_fit_options(parser: ArgumentParser) -> None:
    _add_file_options(parser, y_required=True)
    _add_model_options(parser)
    add = parser.add_argument_group("search").add_argument
    add(
        "--method",
        type=str.lower,
        help="auto (default), oe-qpem, oe-wqpem, ol-qpem, ol-wqpem, one-step-ml or cpf-saem",
    )
    add("--loss", choices=("squared", "huber"), help="huber resists outliers (default: squared)")
    add("--max-iter", metavar="N", type=int, help="limit on the steps of each search")
    add("--workers", metavar="N", type=int, help="threads (default: 1)")
    add("--seed", metavar="N", type=int, dest="rng", help="for the methods that draw")

    add = _add_score_options(parser, "validation")
    add("--validate", metavar="FILE", nargs="+", help="score the model on files laid out alike")

    add = parser.add_argument_group("results").add_argument
    add("--save", metavar="FILE", help="write the model as JSON, for 'lpem simulate' or lpem.load")
    add("--plot", metavar="FILE", help="write a figure of the fit: .png, .pdf or .svg")
    add("--json", action="store_true", help="print one JSON object instead of the summary")


def _add_simulate_options(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a file from 'lpem fit --save'")
    _add_file_options(parser, y_required=False)
    _add_score_options(parser, "prediction")
    add = parser.add_argument_group("results").add_argument
    add("--out", metavar="FILE", help="write the table here as CSV (default: stdout)")
    add("--json", action="store_true", help="print the error as JSON, and no table")


def _add_file_options(parser: ArgumentParser, *, y_required: bool) -> None:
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
    add(
        "--initial",
        choices=("estimate", "periodic", "zero"),
        help="from an unknown state, periodic, or at rest",
    )
    add(
        "--periodic",
        dest="initial",
        action="store_const",
        const="periodic",
        help="each record is whole periods in steady state",
    )


def _add_model_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add(
        "--model",
        required=True,
        type=str.lower,
        choices=ORDERS,
        metavar="MODEL",
        help="wh (Wiener-Hammerstein), wiener, hammerstein, hw (Hammerstein-Wiener), "
        "or the linear arx, armax, oe, bj",
    )
    add(
        "--order",
        required=True,
        nargs="+",
        type=int,
        metavar="N",
        help="; ".join(f"{model}: {orders}" for model, orders in ORDERS.items()),
    )
    add("--delay", metavar="NK", type=int, help="samples (default: 0, or 1 for linear models)")
    add(
        "--nonlinearity",
        metavar="KIND",
        help="spline[:KNOTS], polynomial[:DEGREE], sigmoid, saturation or deadzone "
        f"(default: {DEFAULT_NONLINEARITY}); hw takes one, or two as IN,OUT",
    )
    add(
        "--process-noise",
        metavar="ORDER",
        help="auto, none, white, an AR order ND, or ARMA orders NC,ND (default: auto)",
    )
    add("--measurement-noise", metavar="ORDER", help="the same choices (default: auto)")
    add("--no-offset", action="store_true", help="estimate no constant in the output")


def _add_score_options(parser: ArgumentParser, title: str) -> Any:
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

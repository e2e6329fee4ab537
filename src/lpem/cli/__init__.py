"""The `lpem` command."""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from lpem import __version__
from lpem.cli import demo, fit, simulate
from lpem.cli.options import ERROR, note

INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="lpem",
        description="Fit stochastic nonlinear dynamic models to measured signals.",
        epilog="Try 'lpem demo' first. 'lpem fit --help' has examples.",
    )
    parser.add_argument("--version", action="version", version=f"lpem {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in {"demo": demo, "fit": fit, "simulate": simulate}.items():
        command = commands.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            epilog=module.EXAMPLES,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_options(command)
        command.set_defaults(run=module.run)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a Windows pipe may have no Greek letters
            stream.reconfigure(errors="replace")
    options = parser.parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = _show_warning
            status = options.run(options)
            sys.stdout.flush()
            return status
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return ERROR
    except (ValueError, TypeError, OSError, ImportError, MemoryError) as error:
        note(f"lpem: error: {str(error) or 'out of memory'}")
        return ERROR
    except KeyboardInterrupt:
        note("lpem: interrupted")
        return INTERRUPTED


def _show_warning(message: Any, *where: Any, **more: Any) -> None:
    note(f"lpem: warning: {message}")

"""The `lpem` command."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from lpem.cli.arguments import parser
from lpem.cli.console import ERROR, INTERRUPTED, note


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a Windows pipe may have no Greek letters
            stream.reconfigure(errors="replace")
    options = parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = _show_warning
            status = import_module(f"lpem.cli.{options.command}").run(options)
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

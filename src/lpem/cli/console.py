"""What a command tells the user: notes on stderr, JSON on stdout, and its exit status."""

from __future__ import annotations

import json
import math
import sys
from typing import Any

ERROR, NOT_CONVERGED, INTERRUPTED = 1, 3, 130  # argparse exits with 2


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

"""Picks the build of the chain kernels for this processor, before importing it.

The environment variable LPEM_ISA names another build, for tests and benchmarks.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from lpem._core.cpu import instruction_sets

ISA = os.environ.get("LPEM_ISA") or instruction_sets()[0]
if ISA not in instruction_sets():
    raise ImportError(f"LPEM_ISA is {ISA!r}; this processor runs {', '.join(instruction_sets())}")

if TYPE_CHECKING:
    from lpem._core.chain import baseline as kernels
else:
    kernels = import_module(f"lpem._core.chain.{ISA}")

__all__ = ["ISA", "kernels"]

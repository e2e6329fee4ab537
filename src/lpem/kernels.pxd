# The C-level interface of lpem; see docs/embedding.md.

from lpem._core.ldl cimport ldl
from lpem._core.stream cimport Stream

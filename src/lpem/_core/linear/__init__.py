"""Linear filters, their poles, and regressions on their signals."""

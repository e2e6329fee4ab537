"""`nls`: least squares for any function, and the inference that is particular to it."""

"""Start values, found from the data alone."""

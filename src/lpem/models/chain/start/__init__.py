"""Start values for a chain, from linear approximations of its record."""

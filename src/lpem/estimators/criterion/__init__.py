"""A criterion as a function of θ alone: summed over experiments, without start states."""

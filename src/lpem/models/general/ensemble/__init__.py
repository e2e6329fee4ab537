"""The moments of any model, from many simulated realisations."""

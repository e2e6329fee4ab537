"""How far to trust an estimate: covariance, identifiability and residual tests."""

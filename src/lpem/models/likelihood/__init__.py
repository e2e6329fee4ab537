"""The likelihood of a model with a hidden signal, by quadrature or by particles."""

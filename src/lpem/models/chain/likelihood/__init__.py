"""The likelihood of a chain, by quadrature or particles."""

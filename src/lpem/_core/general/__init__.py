"""The kernels of models that are made of users' functions."""

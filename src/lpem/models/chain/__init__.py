"""Block models: linear filters and static nonlinearities in a row."""

"""What bench/timing.py times: the cases, the rows, and how a cell is measured."""

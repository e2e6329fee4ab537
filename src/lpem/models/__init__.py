"""Models: from blocks or functions to the mean and the innovations, with derivatives."""

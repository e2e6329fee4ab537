"""What a user reads: the result, its summary, comparisons and plots."""

"""The compiled side of a search: from sums over the data to a step."""

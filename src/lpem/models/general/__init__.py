"""Models that are made of users' functions."""

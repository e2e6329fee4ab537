"""The random systems and records of scoreboard.py."""

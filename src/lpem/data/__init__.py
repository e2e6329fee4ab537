"""Users' records: their one check, their parts, and the workers that share them."""

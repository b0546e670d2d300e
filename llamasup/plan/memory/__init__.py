"""How much memory a worker takes, where it goes, and what may be loaded beside it."""

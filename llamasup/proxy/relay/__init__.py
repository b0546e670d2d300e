"""Carrying a request to a worker and its answer back, across crashes."""

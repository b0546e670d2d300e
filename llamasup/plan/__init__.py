"""Checking options or a config, and making the spec of each worker from them."""

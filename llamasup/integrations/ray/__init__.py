"""Serving a config on Ray Serve."""

"""Saved conversations, which outlive the worker that evaluated them."""

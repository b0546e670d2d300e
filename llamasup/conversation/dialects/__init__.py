"""The APIs that clients speak. Nothing else knows their wire formats.

Each has a function that decodes a request into the engine's form, and an encoder that turns the
engine's events into its own.
"""

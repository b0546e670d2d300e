"""Typed options, the help grammar and argv rendering. Nothing here does I/O."""

"""Grammars for the parts of a JSON schema that the engine's own converter passes over."""

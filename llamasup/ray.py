"""A llamasup.toml as a Ray Serve application: `serve run llamasup.ray:app config=llamasup.toml`."""

import importlib.util

from llamasup.errors import InputError

if importlib.util.find_spec("ray") is None:
    raise InputError("Ray is not installed. Install llamasup with its extra: pip install '.[ray]'.")

from llamasup.integrations.ray.application import app

__all__ = ["app"]

import os

import pytest


def require(is_there, what):
    """A developer may do without it, but CI may not."""
    if not is_there:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"This needs {what}.")

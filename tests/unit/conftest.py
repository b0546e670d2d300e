import pytest

from llamasup.options.flags import Flags
from llamasup.options.generated import PINNED


@pytest.fixture(scope="session")
def server():
    pytest.fail("A unit test must not need a llama-server.")


@pytest.fixture(scope="session", autouse=True)
def clean_environment():
    """This takes the place of the fixture that builds the server."""


@pytest.fixture(scope="session")
def flags():
    return Flags(PINNED.values())

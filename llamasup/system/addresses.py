"""Telling the path of a Unix socket from a host or a URL, and checking the hub's address."""

import os
from urllib.parse import urlsplit

from llamasup.errors import InputError


def is_socket(address: str) -> bool:
    """This goes by llama-server's rule for --host, except that http://host.sock is a URL."""
    return address.endswith(".sock") and "://" not in address


def check_hub_address() -> None:
    """The hub's library would fail as it is imported, and quote the password as a wrong port."""
    try:
        _ = urlsplit(os.environ.get("HF_ENDPOINT", "")).port
    except ValueError:
        raise InputError(
            "HF_ENDPOINT is no address. Write https://HOST[:PORT], and in a password write "
            "/ as %2F, ? as %3F and # as %23."
        ) from None

"""Telling the path of a Unix socket from a host or a URL."""


def is_socket(address: str) -> bool:
    """This goes by llama-server's rule for --host, except that http://host.sock is a URL."""
    return address.endswith(".sock") and "://" not in address

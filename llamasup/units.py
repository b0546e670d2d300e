"""Writing sizes for people."""


def shown_size(count: int) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def shown_tokens(count: int) -> str:
    """Write a number of tokens so that it can be given to an option."""
    return f"{count // 1024}k" if count % 1024 == 0 else str(count)

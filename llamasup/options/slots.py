"""How many slots a worker has, and whether they share its context."""

from llamasup.options.model import Options

DEFAULT_SLOTS = 4


def slots(options: Options) -> int:
    return options.parallel if options.parallel and options.parallel > 0 else DEFAULT_SLOTS


def context_parts(options: Options) -> int:
    """Return the number of parts that --ctx-size is split into, which is 1 if slots share it.

    They share it with --kv-unified, and whenever their number is automatic.
    """
    return 1 if options.kv_unified else max(options.parallel or 1, 1)

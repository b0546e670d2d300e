"""The HTTP front: it guards access, and relays everything else to the worker unchanged."""

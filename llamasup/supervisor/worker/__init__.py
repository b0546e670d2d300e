"""One llama-server process, from its start until it is reaped."""

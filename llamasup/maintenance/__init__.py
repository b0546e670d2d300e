"""Looking after this machine: its tools, its caches and its models."""

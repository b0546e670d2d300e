"""From options or a config, through every check, to the spec of each worker."""

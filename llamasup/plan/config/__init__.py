"""Reading a config from a file, a folder or Python."""

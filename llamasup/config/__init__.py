"""Several models and their policies: from a file, a folder or Python to a checked plan."""

"""The checks that a launch must pass, one subject to a file."""

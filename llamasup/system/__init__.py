"""Processes, tasks, folders and the machine."""

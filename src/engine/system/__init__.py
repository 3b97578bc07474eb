"""Processes, the garbage collector and CPU cores."""

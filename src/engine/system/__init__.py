"""Helpers for processes, the garbage collector and CPU cores."""

"""Reads JSON schemas: which values each of their parts allows."""

"""The back end of our own model families."""
